// `mpirun bench_bare RUN OUT free|lockstep` runs a run's model and batch without the engine, which is the limit of a
// training step. Each rank lists in OUT/RANK.ends when its forward and backward passes ended. A free rank waits for no
// other; in lockstep they meet after each step, which shows what cores of unequal speed cost any trainer.

#include "engine/messages/events.h"
#include "engine/runs/folder/run_folder.h"
#include "engine/training/models/language_model.h"
#include "engine/training/state/device.h"

#include <ATen/ops/randint.h>
#include <torch/nn/module.h>

#include <fstream>

using namespace shardscope;
using namespace shardscope::training;

int main(int argc, char** argv) {
    if (argc != 4)
        return 2;
    const RunConfig config = configOf(RunFolder(argv[1]).lastAttempt());
    const Cluster cluster(config);
    LanguageModel model(config, cluster);
    for (const auto& item : model.module().named_parameters())
        item.value().set_data(model.initializer()(item.key(), item.value().sizes()).to(scalarTypeOf(config.precision)));
    const std::vector<at::Tensor> parameters = model.module().parameters();
    const at::Tensor windows =
        at::randint(config.model.vocabulary, {config.batch.micro, config.data.sequenceLength + 1});

    std::ofstream ends(fs::path(argv[2]) / fmt::format("{}.ends", cluster.world().rank()));
    cluster.world().barrier();
    for (Index step = 0; step < config.steps; ++step) {
        model.loss(windows).backward();
        for (const at::Tensor& parameter : parameters)
            parameter.mutable_grad().reset();
        if (std::string_view(argv[3]) == "lockstep")
            cluster.world().barrier();
        ends << fmt::format("{}\n", secondsSinceEpoch()) << std::flush;
    }
}
