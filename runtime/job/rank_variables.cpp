#include <charconv>

#include <tessera/runtime/job/rank_variables.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {
namespace {

enum class Starter : uint8_t { None, Torchrun, OpenMpi, Slurm };

/// A batch script has Slurm's variables too, but is one process, whatever SLURM_NTASKS says.
const char* slurm_size_name(const Variables& variable) {
  const bool is_step = !variable("SLURM_STEP_NUM_TASKS").empty();
  return is_step || variable("ENVIRONMENT") == "BATCH" ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
}

// A single task of Open MPI or Slurm is free to start ranks of its own.
Starter find_starter(const Variables& variable) {
  const auto are_several = [&](const char* rank, const char* size) {
    return !variable(rank).empty() && !variable(size).empty() && variable(size) != "1";
  };
  if (!variable("RANK").empty()) {
    return Starter::Torchrun;
  }
  if (are_several("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")) {
    return Starter::OpenMpi;
  }
  return are_several("SLURM_PROCID", slurm_size_name(variable)) ? Starter::Slurm : Starter::None;
}

std::optional<int64_t> read_number(const Variables& variable, const char* name, int64_t least = 0,
                                   int64_t most = 1 << 24) {
  const std::string text = variable(name);
  if (text.empty()) {
    return std::nullopt;
  }
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  TESSERA_CHECK(
      error == std::errc() && end == text.data() + text.size() && value >= least && value <= most,
      "World: {} must be a whole number from {} to {}, but is \"{}\".", name, least, most, text);
  return value;
}

/// "gpu[07-09,12],login" gives "gpu07".
std::string first_slurm_host(std::string_view list) {
  std::string host;
  while (!list.empty() && list[0] != ',') {
    const bool is_range = list[0] == '[';
    host += is_range ? list.substr(1, list.find_first_of("-,]") - 1) : list.substr(0, 1);
    list.remove_prefix(is_range ? std::min(list.find(']'), list.size() - 1) + 1 : 1);
  }
  return host;
}

RankVariables read_place(const Variables& variable, const char* rank, const char* size,
                         const char* local_rank) {
  const auto count = read_number(variable, size, 1);
  TESSERA_CHECK(count,
                "World: {} is set, but {} is not. Start ranks with `tessera run` or torchrun, "
                "which set both.",
                rank, size);
  RankVariables found{read_number(variable, rank).value_or(0), *count,
                      read_number(variable, local_rank)};
  TESSERA_CHECK(found.rank < found.size, "World: {} is {}, but {} is only {}.", rank, found.rank,
                size, found.size);
  return found;
}

RankVariables read_torchrun(const Variables& variable) {
  auto found = read_place(variable, "RANK", "WORLD_SIZE", "LOCAL_RANK");
  found.local_size = read_number(variable, "LOCAL_WORLD_SIZE", 1);
  found.node = read_number(variable, "GROUP_RANK");
  found.has_store = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return found;
}

RankVariables read_open_mpi(const Variables& variable) {
  auto found = read_place(variable, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                          "OMPI_COMM_WORLD_LOCAL_RANK");
  found.local_size = read_number(variable, "OMPI_COMM_WORLD_LOCAL_SIZE", 1);
  found.master.address = found.local_size == found.size ? "127.0.0.1" : "";
  found.job = variable("PMIX_NAMESPACE") + variable("OMPI_MCA_ess_base_jobid");
  return found;
}

RankVariables read_slurm(const Variables& variable) {
  auto found = read_place(variable, "SLURM_PROCID", slurm_size_name(variable), "SLURM_LOCALID");
  found.node = read_number(variable, "SLURM_NODEID");
  found.master.address = first_slurm_host(variable("SLURM_STEP_NODELIST"));
  if (variable("SLURM_STEP_NUM_NODES") == "1") {
    found.local_size = found.size;
    found.master.address = "127.0.0.1";
  }
  if (const auto job = variable("SLURM_JOB_ID"); !job.empty()) {
    found.job = job + "." + variable("SLURM_STEP_ID");
  }
  return found;
}

}  // namespace

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool has_rank_variables(const Variables& variable) {
  return find_starter(variable) != Starter::None;
}

RankVariables read_rank_variables(const Variables& variable) {
  const auto starter = find_starter(variable);
  if (starter == Starter::None) {
    return {};
  }
  auto found = starter == Starter::Torchrun  ? read_torchrun(variable)
               : starter == Starter::OpenMpi ? read_open_mpi(variable)
                                             : read_slurm(variable);
  if (found.size == 1) {
    return found;
  }
  if (const auto address = variable("MASTER_ADDR"); !address.empty()) {
    found.master.address = address;
  }
  if (const auto port = read_number(variable, "MASTER_PORT", 1, 65535)) {
    found.master.port = static_cast<int>(*port);
  } else if (starter != Starter::Torchrun && !found.job.empty()) {
    // All ranks derive one port from the job's id. It is below the kernel's ephemeral ports.
    found.master.port = static_cast<int>(20000 + mix_bytes(0, found.job) % 9000);
  }
  TESSERA_CHECK(!found.master.address.empty(),
                "World: MASTER_ADDR is not set. Set it to the address of rank 0's host.");
  TESSERA_CHECK(found.master.port != 0,
                "World: MASTER_PORT is not set. Set it to a free port of rank 0's host.");
  return found;
}

}  // namespace tessera::detail
