// Tests the default number of threads, on stand-ins for the files of Linux's control groups.
#include <filesystem>
#include <fstream>
#include <map>

#include "check.h"
#include "dispatch.h"
#include "runtime/quota.h"

namespace jseq {
namespace {

// A line of mountinfo, for the group `top` at a folder under /sys/fs/cgroup.
std::string Mount(const std::string& top, const std::string& folder,
                  const std::string& controllers = "") {
  return "30 25 0:26 " + top + " /sys/fs/cgroup" + folder + " rw,nosuid shared:4 - " +
         (controllers.empty() ? "cgroup2 cgroup2 rw" : "cgroup cgroup rw," + controllers) + "\n";
}

// `files` are under /sys/fs/cgroup.
int CoresWith(const std::string& groups, std::map<std::string, std::string> files,
              const std::string& mounts = Mount("/", "")) {
  namespace fs = std::filesystem;
  // Under Bochs there is no /tmp.
  const fs::path parent = fs::exists("/tmp") ? "/tmp" : ".";
  const fs::path root = parent / ("jseq-quota-" + std::to_string(getpid()));
  const auto write = [&](const std::string& name, const std::string& text) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << "\n";
  };
  write("proc/self/cgroup", groups);
  write("proc/self/mountinfo", "25 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts);
  for (const auto& [name, text] : files) write("sys/fs/cgroup/" + name, text);
  const int cores = QuotaCores(root);
  fs::remove_all(root);
  return cores;
}

}  // namespace

void CheckQuota() {
  current_case = "CPU quotas";
  Require(CoresWith("0::/", {{"cpu.max", "200000 100000"}}) == 2, "version 2");
  Require(CoresWith("0::/", {{"cpu.max", "125000 50000"}}) == 3, "part of a core");
  Require(CoresWith("0::/", {{"cpu.max", "1000 100000"}}) == 1, "less than a core");
  Require(CoresWith("0::/pod/app", {{"pod/cpu.max", "300000 100000"},
                                    {"pod/app/cpu.max", "800000 100000"},
                                    {"other/cpu.max", "100000 100000"}}) == 3,
          "an ancestor's quota");
  for (const char* text : {"max 100000", "", "100000", "100000 0", "many cores"})
    Require(CoresWith("0::/", {{"cpu.max", text}}) == 0, std::string("no quota in ") + text);
  Require(CoresWith("", {}) == 0 && CoresWith("nonsense", {}) == 0, "no control groups");

  for (const std::string mount : {"cpu,cpuacct", "cpu"}) {
    const auto cores = [&](const char* quota) {
      return CoresWith(
          "5:cpuset:/\n4:cpu,cpuacct:/docker/1f\n0::/",
          {{mount + "/cpu.cfs_quota_us", quota}, {mount + "/cpu.cfs_period_us", "100000"}},
          Mount("/", "/cpuset", "cpuset") + Mount("/docker/1f", "/" + mount, "cpu,cpuacct"));
    };
    Require(cores("400000") == 4 && cores("-1") == 0, "version 1");
  }

  for (const std::string controllers : {"", "cpu,cpuacct"}) {
    // The mount point has 6 cores, and the groups under it have 2 and 1.
    const auto cores = [&](const std::string& group, const std::string& top) {
      std::map<std::string, std::string> files;
      for (const auto& [folder, quota] : std::map<std::string, std::string>{
               {"a b", "600000"}, {"a b/app", "200000"}, {"a b/docker", "100000"}}) {
        if (controllers.empty()) {
          files[folder + "/cpu.max"] = quota + " 100000";
        } else {
          files[folder + "/cpu.cfs_quota_us"] = quota;
          files[folder + "/cpu.cfs_period_us"] = "100000";
        }
      }
      return CoresWith(
          "0:" + controllers + ":" + group, files,
          Mount("/other", "/other", controllers) + Mount(top, "/a\\040b", controllers));
    };
    Require(cores("/app", "/") == 2, "a mount point of any name");
    Require(cores("/docker/1f", "/docker/1f") == 6, "the mount's top group");
    Require(cores("/docker/1f/app", "/docker/1f") == 2, "a group below the mount's top");
    Require(cores("/docker/1f/app/task", "/docker/1f") == 2, "an ancestor below the mount's top");
    Require(cores("/lxc\\x2d1/app", "/lxc\\134x2d1") == 2, "a backslash in a group's name");
    Require(cores("/docker/1f2/app", "/docker/1f") == 0, "a group beside the mount's top");
    Require(cores("/../app", "/") == 0, "a group outside the namespace");
  }

  const auto threads = [](int chosen, int quota, int pool) {
    return Settings{nullptr, chosen, quota, ""}.ThreadsFor(pool);
  };
  Require(threads(0, 2, 64) == 2 && threads(0, 8, 4) == 4, "the lesser of quota and pool");
  Require(threads(0, 0, 64) == 64 && threads(0, 0, 0) == 1, "the pool alone");
  Require(threads(6, 2, 64) == 6, "JSEQ_NUM_THREADS");
}

}  // namespace jseq
