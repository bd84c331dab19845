#pragma once

#include "app/worker/trained_model.h"
#include "engine/runs/folder/rank_reporter.h"

namespace shardscope::training {

struct Workload {
    std::shared_ptr<TrainedModel> model;
    std::shared_ptr<TrainingData> data;
};

/// This may complete the config with what only the model knows.
using MakeWorkload = std::function<Workload(RunConfig&, const Attempt&, const Cluster&, RankReporter&)>;

/// Is one rank of the run's last attempt. If it fails, it says why and ends the process.
void runRank(const RunFolder& folder, const MakeWorkload& make);

} // namespace shardscope::training
