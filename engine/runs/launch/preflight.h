#pragma once

// These checks before launch go beyond the config itself. Each adds its findings.

#include "engine/messages/device_report.h"
#include "engine/messages/runs.h"

namespace shardscope {

/// Asks the worker, once for each process.
const DeviceReport& localDevices();
/// Without a driver's device file, "auto" need not spend seconds on loading libtorch.
bool hasGpuDriver();

/// The ranks all run on the machine that `devices` describes.
DeviceChoice chooseDevice(DeviceChoice asked, int ranks, const DeviceReport& devices, std::vector<Finding>& findings);
void checkGpus(const RunConfig& config, const DeviceReport& devices, std::vector<Finding>& findings);
/// `cpuInfo` is the text of /proc/cpuinfo.
void checkCpu(const RunConfig& config, std::string_view cpuInfo, std::vector<Finding>& findings);
/// `bytesPerRank` is what a rank can have at most.
void checkMemory(const RunPlan& plan, Index bytesPerRank, std::vector<Finding>& findings);
Index hostMemoryPerRank(int ranks);

void checkPrograms(bool slurm, std::vector<Finding>& findings);
/// Reads a sample of each file; the worker checks every id that it uses.
void checkData(const RunConfig& config, std::vector<Finding>& findings);
/// `trainedOn` is the last attempt's training data, or empty.
void checkResumedData(const RunConfig& config, const fs::path& checkpoint, const fs::path& trainedOn,
                      std::vector<Finding>& findings);
void checkDisk(const RunConfig& config, const RunPlan& plan, std::vector<Finding>& findings);

} // namespace shardscope
