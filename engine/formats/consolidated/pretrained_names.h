#pragma once

// `from_pretrained` looks for tensors under these names, and fills what it does not find at random.

#include "engine/formats/common/model_files.h"
#include "engine/models/family.h"

namespace shardscope::consolidated {

/// Removes what torch.compile, activation checkpointing, FSDP and Lightning add to a name, at any depth.
std::string withoutWrappers(std::string name);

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

    /// Returns false for a tensor that a Lightning module holds beside the model.
    bool keeps(const std::string& name) const;
    std::string of(const std::string& name) const;
    /// Lists the matrices that `save_pretrained` splits this tensor into, or none if it is not split.
    std::vector<ExpertPart> expertsIn(const std::string& name, const Shape& shape) const;
    /// Tells whether the tensors are those of a PEFT model.
    bool areOfAdapter() const { return m_isAdapter; }

private:
    std::string unwrapped(const std::string& name) const;

    bool m_unwraps = false;
    /// Every name of the model starts with this, once the wrappers within it are gone.
    std::string m_prefix;
    bool m_isAdapter = false;
    std::optional<SavedExperts> m_experts;
};

} // namespace shardscope::consolidated
