// mpirun bench_bare RUN STEPS: the model and batch of a run without the engine, which is the limit of a training step.
// Every rank prints the seconds of each forward and backward pass, and waits for no other.

#include "engine/runs/run_folder.h"
#include "engine/training/device.h"
#include "engine/training/models/language_model.h"
#include "engine/training/stopwatch.h"

#include <ATen/ops/randint.h>
#include <torch/nn/module.h>

using namespace shardscope;
using namespace shardscope::training;

int main(int argc, char** argv) {
    if (argc != 3)
        return 2;
    const RunConfig config = configOf(RunFolder(argv[1]).lastAttempt());
    const Cluster cluster(config);
    LanguageModel model(config, cluster);
    for (const auto& item : model.module().named_parameters())
        item.value().set_data(model.initializer()(item.key(), item.value().sizes()).to(scalarTypeOf(config.precision)));
    const std::vector<at::Tensor> parameters = model.module().parameters();
    const at::Tensor windows =
        at::randint(config.model.vocabulary, {config.batch.micro, config.data.sequenceLength + 1});

    Json::Array seconds;
    cluster.world().barrier();
    for (int step = std::stoi(argv[2]); step > 0; --step) {
        const Stopwatch stopwatch;
        model.loss(windows).backward();
        for (const at::Tensor& parameter : parameters)
            parameter.mutable_grad().reset();
        seconds.emplace_back(stopwatch.seconds());
    }
    fmt::print("{}\n", toText(seconds));
}
