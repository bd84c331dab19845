#pragma once

// `from_pretrained` looks for tensors under these names, and fills what it does not find at random.

#include "engine/formats/common/model_files.h"
#include "engine/models/family.h"
#include "engine/models/parameter_names.h"

namespace shardscope::consolidated {

/// Without arguments, it keeps every name as it is.
class PretrainedNames {
public:
    PretrainedNames() = default;
    /// Refuses tensors whose names prove that the folder would not load as the model of its config.
    PretrainedNames(const Layout& source, const std::vector<const Tensor*>& tensors, const ModelFiles& files);

    /// Returns false for a tensor that a Lightning module holds beside the model, and a name that the config ties.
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
    const Family* m_family = nullptr;
    /// `save_pretrained` leaves out these names of tied weights, as the config restores them.
    std::set<std::string> m_tiedNames;
};

/// Stops a folder whose tensors do not fit its config. Returns the text of the config, which must not tie weights that
/// were trained apart.
std::string configFor(TargetBuilder& builder, std::string config);

} // namespace shardscope::consolidated
