// Tests the default number of threads, on stand-ins for the files of Linux's control groups.
#include <filesystem>
#include <fstream>
#include <map>

#include "check.h"
#include "dispatch.h"
#include "runtime/quota.h"

namespace jseq {
namespace {

// `files` are under /sys/fs/cgroup.
int CoresWith(const std::string& groups, std::map<std::string, std::string> files) {
  namespace fs = std::filesystem;
  // Under Bochs there is no /tmp.
  const fs::path parent = fs::exists("/tmp") ? "/tmp" : ".";
  const fs::path root = parent / ("jseq-quota-" + std::to_string(getpid()));
  const auto write = [&](const std::string& name, const std::string& text) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << "\n";
  };
  write("proc/self/cgroup", groups);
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
          {{mount + "/cpu.cfs_quota_us", quota}, {mount + "/cpu.cfs_period_us", "100000"}});
    };
    Require(cores("400000") == 4 && cores("-1") == 0, "version 1");
  }

  const auto threads = [](int chosen, int quota, int pool) {
    return Settings{nullptr, chosen, quota, ""}.ThreadsFor(pool);
  };
  Require(threads(0, 2, 64) == 2 && threads(0, 8, 4) == 4, "the lesser of quota and pool");
  Require(threads(0, 0, 64) == 64 && threads(0, 0, 0) == 1, "the pool alone");
  Require(threads(6, 2, 64) == 6, "JSEQ_NUM_THREADS");
}

}  // namespace jseq
