// Times Open MPI's collectives on two ranks, in microseconds, as bench_micro.cpp does ours.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

#include <mpi.h>

namespace {

constexpr int kRepeats = 7;

template <typename Call>
void report(const char* kind, int kibibytes, Call call) {
  const int calls = kibibytes == 4 ? 2000 : 3;
  double best = INFINITY;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (int index = 0; index < calls; ++index) {
      call();
    }
    best = std::min(best, 1e6 * (MPI_Wtime() - start) / calls);
  }
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 0) {
    std::printf("{\"%s %d KiB\": %f}\n", kind, kibibytes, best);
  }
}

}  // namespace

int main() {
  MPI_Init(nullptr, nullptr);
  for (const int kibibytes : {4, 32 << 10}) {
    const int count = kibibytes * 256;
    const std::vector<float> input(count, 1);
    std::vector<float> output(count);
    report("all_reduce", kibibytes, [&] {
      MPI_Allreduce(input.data(), output.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    });
    report("all_gather", kibibytes, [&] {
      MPI_Allgather(input.data(), count / 2, MPI_FLOAT, output.data(), count / 2, MPI_FLOAT,
                    MPI_COMM_WORLD);
    });
    report("reduce_scatter", kibibytes, [&] {
      MPI_Reduce_scatter_block(input.data(), output.data(), count / 2, MPI_FLOAT, MPI_SUM,
                               MPI_COMM_WORLD);
    });
  }
  MPI_Finalize();
}
