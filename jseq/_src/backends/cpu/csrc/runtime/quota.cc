#include "runtime/quota.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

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

bool ListsCpu(const std::string& names) { return ("," + names + ",").find(",cpu,") != names.npos; }

// mountinfo writes a space or a backslash in a path as a backslash and three octal digits.
std::string Unescaped(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != path.npos; ++at)
    path.replace(at, 4, 1, std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8));
  return path;
}

// The least quota of a group and its ancestors. A mount shows those from its own top group down,
// and in a container with no cgroup namespace that is not the hierarchy's root.
double LeastCores(const std::string& root, const std::string& group, bool version_2) {
  double cores = kUnlimited;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  // ID PARENT DEVICE TOP MOUNT_POINT OPTIONS [TAG...] - TYPE SOURCE CONTROLLERS
  for (std::string line; std::getline(mounts, line);) {
    if (line.find(version_2 ? " - cgroup2 " : " - cgroup ") == line.npos) continue;
    if (!version_2 && !ListsCpu(line.substr(line.rfind(' ') + 1))) continue;
    std::string unused, top, mount_point;
    std::istringstream(line) >> unused >> unused >> unused >> top >> mount_point;
    top = top == "/" ? "" : Unescaped(top);
    if ((group + "/").rfind(top + "/", 0) != 0) continue;
    const std::string below = group.substr(top.size()) + "/";
    if (below.find("/../") != below.npos) continue;  // The group is outside the namespace.
    for (size_t slash = 0; slash != below.npos; slash = below.find('/', slash + 1)) {
      const std::string folder = root + Unescaped(mount_point) + below.substr(0, slash);
      cores = std::min(cores, CoresOf(folder, version_2));
    }
  }
  return cores;
}

}  // namespace

int QuotaCores(const std::string& root) {
  double cores = kUnlimited;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // ID:CONTROLLER,CONTROLLER:PATH
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == line.npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (controllers.empty() || ListsCpu(controllers))
      cores = std::min(cores, LeastCores(root, line.substr(second + 1), controllers.empty()));
  }
  return cores < kUnlimited ? static_cast<int>(std::ceil(cores)) : 0;
}

}  // namespace jseq
