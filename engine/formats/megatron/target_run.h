#pragma once

// Both writers describe the run that will load their output in the same way.

#include "engine/formats/common/target_builder.h"
#include "engine/formats/megatron/common_state.h"

namespace shardscope::megatron {

class TargetRun {
public:
    /// Refuses degrees that the model does not allow, and sets the target's topology and tag.
    explicit TargetRun(TargetBuilder& builder);

    TargetBuilder& builder;
    const Layout& source;
    Details saved;
    Degrees degrees;
    /// This is empty if neither the source nor the request says which layers the run has.
    std::optional<LayerImpl> impl;
    std::vector<const Tensor*> tensors;
    std::vector<ModelChunk> chunks;
    Index vocabularyRows = 0;
    bool hasOptimizer = false;
    /// The source's random states fit only a run with the same ranks.
    bool keepsRankStates = false;
    /// These agree with the output. They are saved only if they also describe the model.
    py::Value args;

    /// The name is relative to the iteration's folder.
    FileId addFile(const std::string& name, int rank = 0) const;
    /// Lists the roles that an optimizer keeps for the parameter, with their types.
    std::vector<std::pair<std::string, DType>> statesOf(const Tensor& parameter) const;

    /// Lists the source's groups that the experts' optimizer has, or the other one.
    std::vector<int> groupsOf(bool ofExperts) const;
    py::Value savedGroup(int group, bool ofExperts) const;
    /// Gives the step of Adam as PyTorch counts it.
    py::Value stepTensor() const;
    /// Puts PyTorch's state dict into that of mixed precision or of the distributed optimizer, if the run has either.
    py::Value wrapped(py::Value inner) const;
    bool wrapsOptimizer() const;

    /// Gives what both formats save beside the tensors, without the optimizer.
    py::Value commonState() const;
    /// Adds the files beside the shards, and what the run has to be told.
    void finish() const;

private:
    void chooseDegrees();
    void chooseStages();
    void chooseVocabulary();
    void checkOptimizer();
    void updateArgs();

    Json m_pipelineArgs = Json::Object();
    bool m_hasExperts = false;
    bool m_describesModel = false;
};

} // namespace shardscope::megatron
