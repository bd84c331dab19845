// This program is one training rank: `mpirun shardscope-worker RUN_FOLDER`.

#include "app/worker/build_facts.h"
#include "app/worker/rank.h"
#include "app/worker/token_file.h"
#include "engine/training/models/language_model.h"
#include "engine/training/state/cuda_backend.h"

#include <dlfcn.h>
#include <link.h>

using namespace shardscope;
using namespace shardscope::training;

namespace {

class BuiltInModel final : public TrainedModel {
public:
    BuiltInModel(const RunConfig& config, const Cluster& cluster)
        : m_model(config, cluster), m_device(cluster.device()) {}

    std::unique_ptr<Engine> makeEngine(const RunConfig& config, const Cluster& cluster, bool resumes) override {
        if (!resumes && config.model.pretrained.empty())
            return std::make_unique<Engine>(m_model.module(), config, cluster, m_model.initializer());
        auto engine = std::make_unique<Engine>(m_model.module(), config, cluster,
                                               [](const std::string&, at::IntArrayRef) { return at::Tensor(); });
        if (!resumes)
            engine->loadWeights(config.model.pretrained);
        return engine;
    }

    void setTraining(bool training) override { m_model.setTraining(training); }
    at::Tensor loss(const Batch& batch) override { return m_model.loss(idsOn(m_device, batch.tokens, batch.rows)); }

    std::optional<ExpertEvent> takeExpertLoad(bool diagnose) override {
        return m_model.router() ? m_model.router()->takeLoad(diagnose) : std::nullopt;
    }

private:
    LanguageModel m_model;
    at::Device m_device;
};

Workload builtInWorkload(const RunConfig& config, const Attempt&, const Cluster& cluster, RankReporter&) {
    return {std::make_shared<BuiltInModel>(config, cluster), std::make_shared<Batches>(config)};
}

fs::path loadedLibTorch() {
    link_map* library = nullptr;
    ::dlinfo(::dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), RTLD_DI_LINKMAP, static_cast<void*>(&library));
    return fs::path(library->l_name).parent_path().parent_path();
}

} // namespace

int main(int argc, char** argv) {
    const std::string_view argument = argc == 2 ? argv[1] : "";
    try {
        if (argument == "--devices") {
            fmt::print("{}\n", toText(toJson(cuda::report())));
            return 0;
        }
        if (argument == "--version" || argument == "--libtorch") {
            const std::string torch = loadedLibTorch();
            fmt::print("{}", argument == "--version" ? describeWorker("in " + torch) : torch + '\n');
            return 0;
        }
        if (argument.empty() || argument.starts_with('-')) {
            fmt::print(argument == "--help" ? stdout : stderr, "{}", workerUsage);
            return argument == "--help" ? 0 : 2;
        }
        runRank(RunFolder(argument), builtInWorkload);
        return 0;
    } catch (const std::exception& error) {
        fmt::print(stderr, "shardscope-worker: {}\n", error.what());
        return 2;
    }
}
