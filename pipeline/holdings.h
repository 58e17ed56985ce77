#pragma once

#include <set>

#include <torch/nn/module.h>

#include <tessera/pipeline/chain.h>
#include <tessera/pipeline/mailbox.h>

namespace tessera::detail {

/// Which meshes hold each parameter and buffer of a model. A parameter has several holders when
/// there are several pipelines, and when it is tied across stages. Both are the same to this class.
class Holdings {
 public:
  struct Entry {
    std::string name;
    at::Tensor tensor;
    bool is_parameter;
    std::set<size_t> holders;
    /// The tensor's layout on each mesh that shares it, by the index of the mesh.
    std::map<size_t, Layout> layouts;
  };

  /// `meshes_of_segments` lists, for each segment, the meshes that run it.
  Holdings(const torch::nn::Module& model, const Chain& chain,
           const std::vector<std::set<size_t>>& meshes_of_segments, Mailbox& mailbox);

  /// A module with this mesh's tensors alone, under the model's names.
  const std::shared_ptr<torch::nn::Module>& stage() const { return stage_; }
  const std::vector<Entry>& entries() const { return entries_; }
  bool holds(const Entry& entry) const { return entry.holders.contains(mailbox_.own()); }
  bool is_in_model(const at::Tensor& tensor) const {
    return indices_.contains(tensor.unsafeGetTensorImpl());
  }
  bool is_first_holder(const at::Tensor& parameter) const;
  /// The other meshes with which this one sums a gradient.
  std::set<size_t> partners() const;
  /// Leaves the other meshes' parameters with a shape and no memory.
  void release_others() const;
  /// The same for one tensor, unless this mesh holds it. Any use of it is then an error.
  void release(const Entry& entry) const;

  /// Runs `backward`, and sums the gradients that it adds over the holders of each parameter.
  void summing_gradients(const std::function<void()>& backward);
  /// On rank 0, the whole tensor of this name. Elsewhere it is undefined.
  at::Tensor gather(const std::string& name);

 private:
  std::vector<size_t> shared_entries() const;
  void add_to_stage(const Entry& entry);
  void refuse_rescaled_copies(const torch::nn::Module& model) const;
  void compare_with_other_holders();
  void announce_stage();
  /// For each partner, how many gradients this mesh sends it to add up, and how many it is sent.
  std::map<size_t, Mailbox::Counts> gradients_to_add() const;
  void send_gradient(size_t index, size_t to);
  at::Tensor receive_gradient(size_t index, size_t from);
  size_t adder_of(size_t index) const;

  Mailbox& mailbox_;
  std::vector<Entry> entries_;
  std::map<const void*, size_t> indices_;
  std::shared_ptr<torch::nn::Module> stage_;
  /// Tell the rest of the library that this mesh is one stage of several.
  std::vector<std::shared_ptr<void>> stage_marks_;
  /// The modules under `stage_`, by dotted name.
  std::map<std::string, std::shared_ptr<torch::nn::Module>> stage_parts_;
};

}  // namespace tessera::detail
