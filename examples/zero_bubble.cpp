// A pipeline without bubbles, for a stock LibTorch model. The schedule splits each backward pass in
// two, and the model needs no change for that. The program prints the timelines.
//
//   tessera run -n 2 zero_bubble

#include <iostream>

#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

int main() {
  return run_main([] {
    const auto world = World::from_environment();
    torch::nn::Sequential model;
    for (int layer = 0; layer < 4; ++layer) {
      model->push_back(torch::nn::Linear(32, 32));
      model->push_back(torch::nn::Tanh());
    }
    const auto inputs = torch::randn({8, 32});
    const auto loss = [](const at::Tensor& output, const at::Tensor& targets) {
      return (output - targets).square().sum() / 8;
    };
    loss(model->forward(inputs), inputs).backward();
    const double expected = clip_grad_norm(model->parameters(), INFINITY).item<double>();
    model->zero_grad();

    const auto layout =
        PipelineLayout::split_at({"2", "4", "6"}).on_meshes(2).with_micro_batches(4);
    Pipeline pipeline(world, *model, chain_of(model), {layout}, {.schedule = zero_bubble_v});
    pipeline.forward_backward(inputs, inputs, loss);

    const double norm = clip_grad_norm(pipeline, INFINITY).item<double>();
    TORCH_CHECK(std::abs(norm / expected - 1) < 1e-5, "the schedule changed the gradients");
    if (world.rank() == 0) {
      std::cout << "1F1B\n"
                << one_f_one_b(2, 2, 4).timeline() << "\nZB1P\n"
                << zero_bubble(2, 2, 4).timeline() << "\nZB-V\n"
                << zero_bubble_v(2, 4, 4).timeline()
                << "\nThe norm of the gradients equals that of one process.\n";
    }
  });
}
