#include "runtime/quota.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>

namespace jseq {
namespace {

constexpr double kUnlimited = 1 << 20;  // cores

std::string FirstLine(const std::string& path) {
  std::string line;
  std::ifstream file(path);
  std::getline(file, line);
  return line;
}

// Version 2 writes "QUOTA PERIOD", with "max" for no quota. Version 1 has a file for each, and -1.
double CoresOf(const std::string& group, bool version_2) {
  const std::string text = version_2 ? FirstLine(group + "/cpu.max")
                                     : FirstLine(group + "/cpu.cfs_quota_us") + " " +
                                           FirstLine(group + "/cpu.cfs_period_us");
  char* rest;
  const double quota = std::strtoll(text.c_str(), &rest, 10);
  const double period = std::strtoll(rest, nullptr, 10);
  return quota > 0 && period > 0 ? quota / period : kUnlimited;
}

// Every ancestor's quota applies too. Going up also finds the quota of a container that is told the
// host's path for its group, but has only that group mounted.
double LeastCores(const std::string& mount, std::string path, bool version_2) {
  double cores = CoresOf(mount + path, version_2);
  for (size_t slash; (slash = path.rfind('/')) != path.npos;) {
    path.erase(slash);
    cores = std::min(cores, CoresOf(mount + path, version_2));
  }
  return cores;
}

}  // namespace

int QuotaCores(const std::string& root) {
  const std::string mounts = root + "/sys/fs/cgroup";
  double cores = kUnlimited;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // ID:CONTROLLER,CONTROLLER:PATH
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == line.npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    const std::string path = line.substr(second + 1);
    if (controllers.empty()) {
      cores = std::min(cores, LeastCores(mounts, path, true));
    } else if (("," + controllers + ",").find(",cpu,") != line.npos) {
      for (const std::string& name : {controllers, std::string("cpu")})
        cores = std::min(cores, LeastCores(mounts + "/" + name, path, false));
    }
  }
  return cores < kUnlimited ? static_cast<int>(std::ceil(cores)) : 0;
}

}  // namespace jseq
