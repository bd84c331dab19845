#pragma once

// The names under which `from_pretrained` looks for a checkpoint's tensors. It fills what it does not find at random.

#include "engine/formats/common/model_files.h"
#include "engine/models/family.h"

namespace shardscope::consolidated {

/// One expert's matrix within a tensor that stacks all experts of a layer.
struct ExpertPart {
    std::string name;
    Box box;
};

/// Without arguments, it keeps every name as it is.
class PretrainedNames {
public:
    PretrainedNames() = default;
    /// Refuses tensors whose names prove that the folder would not load as the model of its config.
    PretrainedNames(const Layout& source, const std::vector<const Tensor*>& tensors, const ModelFiles& files);

    /// False for a tensor that a Lightning module holds beside the model.
    bool keeps(const std::string& name) const;
    std::string of(const std::string& name) const;
    /// The matrices that `save_pretrained` takes this tensor apart into; none if it stays whole.
    std::vector<ExpertPart> expertsIn(const std::string& name, const Shape& shape) const;
    /// The tensors are a PEFT adapter, without its base model.
    bool areOfAdapter() const { return m_isAdapter; }

private:
    std::string unwrapped(std::string name) const;
    void findAdapter(const std::vector<std::string>& names, const ModelFiles& files);

    bool m_unwraps = false;
    /// What every name of the model starts with, once the wrappers within it are gone.
    std::string m_prefix;
    bool m_isAdapter = false;
    std::optional<SavedExperts> m_experts;
};

} // namespace shardscope::consolidated
