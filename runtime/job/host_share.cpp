#include <algorithm>

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <tessera/runtime/job/host_share.h>
#include <tessera/runtime/job/rank_variables.h>

namespace tessera::detail {
namespace {

double fewest_cores(const std::vector<std::string>& views) {
  std::vector<double> users(CPU_SETSIZE);
  for (const auto& view : views) {
    for (size_t core = 0; view.at(core) != ' '; ++core) {
      users.at(core) += view[core] == '1' ? 1 : 0;
    }
  }
  double fewest = CPU_SETSIZE;
  for (const auto& view : views) {
    double cores = 0;
    for (size_t core = 0; view[core] != ' '; ++core) {
      cores += view[core] == '1' ? 1 / users[core] : 0;
    }
    fewest = std::min(fewest, cores);
  }
  // Makes up for rounding, so that six shares of 1/6 count as a whole core.
  return fewest + 1e-9;
}

}  // namespace

std::string view_of_host() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof(cores), &cores);
  std::string view;
  for (int core = 0, left = CPU_COUNT(&cores); left > 0; ++core) {
    view += CPU_ISSET(core, &cores) ? '1' : '0';
    left -= view.back() == '1' ? 1 : 0;
  }
  view += " " + environment_variable("CUDA_VISIBLE_DEVICES");
  // Under Slurm's cgroups every rank calls its GPU 0. Only the device files that a rank may open
  // show which GPU it has.
  constexpr int kMostGpus = 32;
  for (int gpu = 0; gpu < kMostGpus; ++gpu) {
    if (access(fmt::format("/dev/nvidia{}", gpu).c_str(), R_OK | W_OK) == 0) {
      view += fmt::format(" {}", gpu);
    }
  }
  return view;
}

HostShare share_of_host(const std::vector<std::string>& views, size_t own) {
  const auto gpus_in = [](std::string_view view) { return view.substr(view.find(' ')); };
  const auto users_before = [&](size_t end) {
    return std::ranges::count(views.begin(), views.begin() + static_cast<int64_t>(end),
                              gpus_in(views[own]), gpus_in);
  };
  return {fewest_cores(views), users_before(views.size()), users_before(own)};
}

}  // namespace tessera::detail
