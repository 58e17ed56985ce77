#include <tessera/runtime/job/rank_variables.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

/// From "NAME=value" words. Of two with one name, the first counts.
detail::Variables variables_from(const std::string& words) {
  return [text = " " + words + " "](const char* name) {
    const size_t found = text.find(fmt::format(" {}=", name));
    const size_t start = found + std::strlen(name) + 2;
    return found == std::string::npos ? "" : text.substr(start, text.find(' ', start) - start);
  };
}

detail::RankVariables read_from(const std::string& words) {
  return detail::read_rank_variables(variables_from(words));
}

}  // namespace

TEST_CASE("Open MPI's variables give each job on one host a port of its own, on loopback") {
  const std::string words =
      "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 ";
  const auto local = read_from(words + "OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=first");
  CHECK(local.rank == 3);
  CHECK(local.size == 4);
  CHECK(local.local_rank == 1);
  CHECK(local.master.address == "127.0.0.1");
  CHECK(local.master.port !=
        read_from(words + "OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=second").master.port);
  assert_throws([&] { read_from(words + "OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=first"); },
                {"MASTER_ADDR"});
  CHECK(read_from(words + "RANK=0 WORLD_SIZE=1").size == 1);
}

TEST_CASE("Slurm's steps are ranks, its batch scripts are not, and its first host is the master") {
  const std::string step =
      "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_NTASKS=16 ENVIRONMENT=BATCH SLURM_JOB_ID=7 ";
  for (const auto& [list, first] : {std::pair("gpu[07-09,12],login", "gpu07"),
                                    {"alpha,beta", "alpha"},
                                    {"rack[2,4]-n[10-11]", "rack2-n10"},
                                    {"solo", "solo"}}) {
    CHECK(read_from(step + "SLURM_STEP_NODELIST=" + list).master.address == first);
  }
  const auto chosen = read_from(step + "SLURM_STEP_NODELIST=alpha MASTER_ADDR=beta MASTER_PORT=99");
  CHECK(chosen.size == 8);
  CHECK(chosen.master.address == "beta");
  CHECK(chosen.master.port == 99);
  CHECK(detail::has_rank_variables(variables_from("SLURM_PROCID=1 SLURM_NTASKS=2")));
  CHECK(!detail::has_rank_variables(
      variables_from("SLURM_PROCID=0 SLURM_NTASKS=2 ENVIRONMENT=BATCH")));
  CHECK(!detail::has_rank_variables(variables_from("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1")));
}

TEST_CASE("a missing or malformed variable is named") {
  for (const auto& [words, name] :
       {std::pair("RANK=0", "WORLD_SIZE"),
        {"RANK=one WORLD_SIZE=2", "\"one\""},
        {"RANK=2 WORLD_SIZE=2", "RANK is 2"},
        {"RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=0", "LOCAL_WORLD_SIZE"},
        {"RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "MASTER_ADDR"},
        {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=alpha", "MASTER_PORT"},
        {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=alpha MASTER_PORT=65536", "65536"}}) {
    assert_throws([&] { read_from(words); }, {name});
  }
}

}  // namespace tessera::testing
