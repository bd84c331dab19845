#include "app/python/script_engine.h"

#include "engine/containers/pickle.h"
#include "engine/containers/torch_file.h"
#include "engine/runs/config/config_reader.h"
#include "engine/storage/memory_store.h"

#include <set>

namespace shardscope::training {

std::vector<ParameterSpec> specsOf(const ModelParts& model) {
    std::vector<ParameterSpec> specs;
    std::set<const void*> seen;
    for (const auto& [name, tensor] : model.parameters)
        if (tensor.requires_grad() && seen.insert(tensor.unsafeGetTensorImpl()).second)
            specs.push_back({name, tensor.sizes().vec()});
    return specs;
}

ScriptEngine::ScriptEngine(ModelParts model, const Json& config, std::optional<Index> width,
                           std::shared_ptr<Transport> transport, at::Device device)
    : m_cluster(std::move(transport), device) {
    CheckedConfig checked =
        checkScriptConfig(config, m_cluster.world().size(), device.is_cpu() ? DeviceChoice::Cpu : DeviceChoice::Cuda,
                          specsOf(model), width);
    refuseErrors(checked.findings);
    m_findings = std::move(checked.findings);
    m_engine.emplace(std::move(model), checked.config, m_cluster);
}

Json ScriptEngine::step(bool diagnose) {
    m_saver.awaitCopy();
    const StepResult result = m_engine->step(diagnose);
    Json report = Json::Object{{"loss", result.loss},
                               {"grad_norm", result.gradientNorm},
                               {"loss_scale", result.lossScale},
                               {"skipped", result.skipped},
                               {"compressed", result.optimizer.compressed},
                               {"bytes_sent", m_cluster.world().traffic().trainingBytes}};
    report.set("compression", toJson(result.optimizer.compression));
    report.set("variance", toJson(result.optimizer.variance));
    report.set("freeze", toJson(result.optimizer.freeze));
    return report;
}

void ScriptEngine::save(const fs::path& folder, ScriptState script, const std::string& pickled,
                        std::function<void()> onWhole) {
    const py::Value state = readTorchFile(ByteSource(*fileInMemory("client_state", pickled).open())).root;
    script.client = state.at("client");
    script.scheduler = state.at("scheduler");
    script.groups = state.at("groups").elements();
    m_saver.await();
    m_engine->settleParameters();
    onWhole ? m_saver.start(*m_engine, folder, script, std::move(onWhole)) : m_engine->save(folder, script);
}

void ScriptEngine::finishSave() {
    m_saver.await();
    m_cluster.world().barrier();
}

LoadedCheckpoint ScriptEngine::load(const fs::path& checkpoint, const ResumeOptions& options) {
    const ResumeResult resumed = m_engine->resume(checkpoint, options);
    const ScriptState& script = resumed.script;
    LoadedCheckpoint loaded{.path = resumed.path, .ofRank = toText(script.ofRank), .notes = resumed.notes};
    const py::Value state = py::makeDict({{"client", script.client.without({"ds_config"})},
                                          {"scheduler", script.scheduler},
                                          {"groups", py::makeList(script.groups)}});
    loaded.state.pickle = py::writePickle(state, [&](const std::shared_ptr<py::Storage>& storage) {
        return loaded.state.storages.emplace(std::to_string(loaded.state.storages.size()), py::contentOf(*storage))
            .first->first;
    });
    return loaded;
}

} // namespace shardscope::training
