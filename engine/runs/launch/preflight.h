#pragma once

// These checks before launch go beyond the config itself. Each adds its findings.

#include "engine/layout/layout.h"
#include "engine/messages/device_report.h"
#include "engine/messages/run_config.h"
#include "engine/messages/runs.h"
#include "engine/runs/folder/run_folder.h"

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

void checkPrograms(const RunConfig& config, bool slurm, std::vector<Finding>& findings);
/// Reads a sample of each file; the worker checks every id that it uses.
void checkData(const RunConfig& config, std::vector<Finding>& findings);
/// `trainedOn` is the last attempt's training data, or empty.
void checkResumedData(const RunConfig& config, const fs::path& checkpoint, const fs::path& trainedOn,
                      std::vector<Finding>& findings);
void checkDisk(const RunConfig& config, const RunPlan& plan, std::vector<Finding>& findings);

// These functions check that stored weights are those of the config's model. Shapes do not prove it: heads,
// activations and rotations have none of their own.

/// Refuses a checkpoint whose tensors, or the config.json beside them, are of another model.
void requireSameModel(const Layout& layout, const RunConfig& config, std::vector<Finding>& findings);

/// Refuses a pretrained folder whose weights the config's model would lack, drop or misread.
void checkPretrainedWeights(const RunConfig& config, std::vector<Finding>& findings);

/// Opens a checkpoint to resume. Fails unless it is whole and of one save, and a large sample of it is finite.
Layout openSound(const fs::path& path);
/// Opens the newest checkpoint of a folder that openSound() takes, and warns of those that it passes over.
Layout newestSoundIn(const fs::path& folder, std::vector<Finding>& findings);
/// Gives the absolute path without links, or the URL.
std::string canonicalOf(const Location& checkpoint);

struct ResumePoint {
    /// The path is empty if the run has saved nothing, and starts again.
    fs::path path;
    Index step = 0;
};

/// Finds the checkpoint at `asked`, or else the newest that is whole and finite: of those in `asked`, or of the run's
/// own. Refuses one that does not fit the config's model.
ResumePoint findResumePoint(const RunFolder& run, const fs::path& asked, const RunConfig& config,
                            std::vector<Finding>& findings);

void noteConfigChanges(const Json& before, const Json& after, std::vector<Finding>& findings);

/// Checkpoints of the steps that the attempt will repeat belong to another history. They move into its folder, so that
/// they are neither replaced nor taken for the newest. `latest` then names the newest that is left.
void setAsideLaterCheckpoints(const RunFolder& run, const Attempt& attempt);

/// Lists the attempts of a script in which the user chose the checkpoint to resume.
std::vector<Attempt> rollbacksOf(const RunFolder& run);
/// A script's checkpoints stay where they are when the user goes back, so their times tell them from newer ones.
/// `written` may look at every file, so it is asked last.
bool abandons(const Attempt& rollback, const std::string& checkpoint, Index step,
              const std::function<double()>& written);

} // namespace shardscope
