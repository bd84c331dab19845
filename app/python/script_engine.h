#pragma once

// This is the engine as a Python script uses it, without anything of Python's.

#include "app/python/script_saver.h"
#include "engine/models/family.h"

namespace shardscope::training {

/// A pickle, and the bytes of each storage that its tensors name.
struct Pickled {
    std::string pickle;
    std::map<std::string, std::string> storages;
};

struct LoadedCheckpoint {
    std::string path;
    /// This dict has the keys "client", "scheduler" and "groups".
    Pickled state;
    /// This is JSON.
    std::string ofRank;
    std::vector<std::string> notes;
};

/// Lists the trainable parameters, each under its first name.
std::vector<ParameterSpec> specsOf(const ModelParts& model);

class ScriptEngine {
public:
    ScriptEngine(ModelParts model, const Json& config, std::optional<Index> width, std::shared_ptr<Transport> transport,
                 at::Device device);

    Engine& engine() { return *m_engine; }
    /// These are the config's warnings and notes.
    const std::vector<Finding>& findings() const { return m_findings; }

    /// Returns what the step did, with the keys of its events.
    Json step(bool diagnose);
    /// `pickled` is what torch.save makes of a dict like LoadedCheckpoint::state. With `onWhole`, the files are written
    /// in the background.
    void save(const fs::path& folder, ScriptState script, const std::string& pickled, std::function<void()> onWhole);
    /// Returns once this rank has nothing left to write. It needs no other rank, but rank 0 waits for their files.
    void awaitSave() { m_saver.await(); }
    /// Returns on all ranks once the last checkpoint is whole.
    void finishSave();
    LoadedCheckpoint load(const fs::path& checkpoint, const ResumeOptions& options);
    /// Call this before the model may change its parameters.
    void awaitCopy() { m_saver.awaitCopy(); }
    /// Gives the parameters back to autograd. Nothing else may be called afterwards.
    void close() { m_engine.reset(); }

private:
    Cluster m_cluster;
    std::vector<Finding> m_findings;
    std::optional<Engine> m_engine;
    ScriptSaver m_saver;
};

} // namespace shardscope::training
