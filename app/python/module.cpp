// This binds the engine as shardscope.torch._native. Whatever may wait for another rank lets go of Python's lock.

#include "app/python/bindings.h"
#include "app/python/process_group.h"
#include "app/python/script_engine.h"
#include "engine/runs/config/config_document.h"
#include "engine/training/state/cuda_backend.h"

#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>

namespace shardscope::training {
namespace {

using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
using Named = std::vector<std::pair<std::string, at::Tensor>>;

std::vector<NamedTensor> namedTensors(const Named& pairs) {
    std::vector<NamedTensor> tensors;
    for (const auto& [name, tensor] : pairs)
        tensors.push_back({name, tensor});
    return tensors;
}

void raiseInPython(std::exception_ptr thrown) { // NOLINT(performance-unnecessary-value-param): pybind11's signature
    try {
        std::rethrow_exception(thrown);
    } catch (const Error& error) {
        pybind11::set_error(pybind11::module_::import("shardscope")
                                .attr(error.kind() == Error::Kind::Input ? "InputError" : "FindingError"),
                            error.what());
    } catch (const pybind11::builtin_exception&) {
        throw;
    } catch (const pybind11::error_already_set&) {
        throw;
    } catch (const std::exception&) {
        torch::translate_exception_to_python(thrown);
    }
}

/// Each has the group's place among the optimizer's, its shards, and the range of each member in them.
pybind11::list flatGroupsOf(const Engine& engine) {
    pybind11::list groups;
    for (const FlatGroup& group : engine.state().groups) {
        std::vector<std::tuple<std::string, Index, Index>> members;
        for (const Parameter* member : group.members)
            members.emplace_back(member->name, member->shardOffset, member->shardOffset + member->owned.size());
        groups.append(pybind11::make_tuple(group.source, group.master, group.expAvg, group.expAvgSq,
                                           group.gradientShard, members));
    }
    return groups;
}

void bindEngine(pybind11::module_& module) {
    pybind11::class_<GroupSettings>(module, "GroupSettings")
        .def_readwrite("lr", &GroupSettings::learningRate)
        .def_readwrite("weight_decay", &GroupSettings::weightDecay)
        .def_readwrite("beta1", &GroupSettings::beta1)
        .def_readwrite("beta2", &GroupSettings::beta2)
        .def_readwrite("eps", &GroupSettings::epsilon);
    pybind11::class_<Engine>(module, "Engine")
        .def("begin_forward", &Engine::beginForward, Unlocked())
        .def(
            "enter", [](Engine& engine, std::size_t block) { engine.blocks().enter(block); }, Unlocked())
        .def("leave", [](Engine& engine) { engine.blocks().leave(); })
        .def(
            "hold", [](Engine& engine, std::size_t block) { engine.gatherer().hold(block); }, Unlocked())
        .def(
            "hold_all", [](Engine& engine) { engine.gatherer().holdAll(); }, Unlocked())
        .def("settle", &Engine::settleParameters, Unlocked())
        .def(
            "backward",
            [](Engine& engine, const at::Tensor& loss, std::optional<bool> isLast, bool divides, bool retainGraph) {
                engine.backward(loss, {isLast, divides, retainGraph});
            },
            Unlocked())
        .def("load_weights", &Engine::loadWeights, Unlocked())
        .def("set_buffers", [](Engine& engine, const Named& buffers) { engine.setBuffers(namedTensors(buffers)); })
        .def("settings_of", &Engine::settingsOf, pybind11::return_value_policy::reference_internal)
        .def("learning_rates", &Engine::learningRates)
        .def("flat_groups", &flatGroupsOf)
        .def("before_update",
             [](Engine& engine, const std::function<void(double)>& call) {
                 engine.beforeUpdate = [call](const StepInputs& inputs) {
                     if (call)
                         call(inputs.summedScale);
                 };
             })
        .def_property_readonly("is_step_due", &Engine::isStepDue)
        .def_property_readonly("micro_batches", &Engine::microBatches)
        .def_property_readonly("memory",
                               [](const Engine& engine) {
                                   const MemoryEvent memory = engine.memory();
                                   return std::pair(memory.weights, memory.optimizer);
                               })
        .def_property_readonly("steps", [](const Engine& engine) { return engine.counters().steps; })
        .def_property_readonly("skipped_steps", [](const Engine& engine) { return engine.counters().skippedSteps; })
        .def_property_readonly("samples", [](const Engine& engine) { return engine.counters().samples; })
        .def_property_readonly("loss_scale", [](const Engine& engine) { return engine.counters().scaler.scale; })
        .def_property_readonly("stage", [](const Engine& engine) { return engine.state().config.zero.stage; })
        .def_property_readonly("clipping", [](const Engine& engine) { return engine.state().config.gradientClipping; })
        .def_property_readonly("precision",
                               [](const Engine& engine) { return nameOf(engine.state().config.precision); })
        .def_property_readonly("batch", [](const Engine& engine) {
            const BatchConfig& batch = engine.state().config.batch;
            return std::tuple(batch.total, batch.micro, batch.accumulation);
        });
}

void bindScriptEngine(pybind11::module_& module) {
    pybind11::class_<ScriptEngine>(module, "ScriptEngine")
        .def(pybind11::init([](const pybind11::handle& parts, const std::string& config, std::optional<Index> width,
                               const std::string& group, const std::string& deviceName) {
            ModelParts model = partsFrom(parts);
            const pybind11::gil_scoped_release unlocked;
            const at::Device device(deviceName);
            if (!device.is_cpu())
                cuda::select(device.index());
            return std::make_unique<ScriptEngine>(std::move(model), parseJson(config, "the config"), width,
                                                  connectProcessGroup(group, device), device);
        }))
        .def_property_readonly("engine", &ScriptEngine::engine, pybind11::return_value_policy::reference_internal)
        .def("findings", [](const ScriptEngine& engine) { return toText(toJson(engine.findings())); })
        .def(
            "step", [](ScriptEngine& engine, bool diagnose) { return toText(engine.step(diagnose)); }, Unlocked())
        .def(
            "save",
            [](ScriptEngine& engine, const fs::path& folder, const std::string& tag, const std::string& pickled,
               const std::string& ofRank, const std::map<std::string, std::string>& files, bool withoutFrozen,
               bool updatesLatest, const std::function<void()>& onWhole) {
                engine.save(folder,
                            {.tag = tag,
                             .ofRank = parseJson(ofRank, "the rank's state"),
                             .files = files,
                             .withoutFrozen = withoutFrozen,
                             .updatesLatest = updatesLatest},
                            pickled, onWhole);
            },
            Unlocked())
        .def("close", &ScriptEngine::close)
        .def("await_copy", &ScriptEngine::awaitCopy, Unlocked())
        .def("await_save", &ScriptEngine::awaitSave, Unlocked())
        .def("finish_save", &ScriptEngine::finishSave, Unlocked())
        .def("load", [](ScriptEngine& engine, const fs::path& checkpoint, bool loadsOptimizer, bool strict) {
            const LoadedCheckpoint loaded = [&] {
                const pybind11::gil_scoped_release unlocked;
                return engine.load(checkpoint, {loadsOptimizer, strict});
            }();
            pybind11::dict storages;
            for (const auto& [key, bytes] : loaded.state.storages)
                storages[key.c_str()] = pybind11::bytes(bytes);
            return pybind11::make_tuple(loaded.path, pybind11::bytes(loaded.state.pickle), storages, loaded.ofRank,
                                        loaded.notes);
        });
}

} // namespace

ModelParts partsFrom(const pybind11::handle& parts) {
    ModelParts model{.parameters = namedTensors(parts.attr("parameters")().cast<Named>()),
                     .buffers = namedTensors(parts.attr("buffers")().cast<Named>()),
                     .groups = parts.attr("groups").cast<std::vector<std::vector<std::string>>>(),
                     .keepsBufferTypes = true};
    for (const pybind11::handle prefix : parts.attr("blocks"))
        model.blocks.emplace_back(prefix.cast<std::string>(), nullptr);
    return model;
}

PYBIND11_MODULE(_native, module) {
    pybind11::register_local_exception_translator(raiseInPython);
    bindEngine(module);
    bindScriptEngine(module);
    module.def("fine_tune", &fineTune);
    module.def("share_address", &shareAddress, Unlocked());
    module.def("read_config", [](const fs::path& file) {
        std::vector<Finding> findings;
        return toText(readConfigFile(file, findings));
    });
    module.def("has_tokenizer", &hasTokenizer);
}

} // namespace shardscope::training
