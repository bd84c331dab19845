#pragma once

// AutoEP replaces each mixture-of-experts block of a transformers model with a module of its own, which has other names
// and a share of the stacked experts. A layout has the names and tensors of transformers, as for a run without AutoEP.

#include "engine/formats/common/layout_builder.h"

#include <array>

namespace shardscope::deepspeed {

inline constexpr std::string_view autoEpLayersKey = "ds_autoep_layers";

/// AutoEP's `key` holds one of the equal parts into which the rows of transformers' `stacked` fall.
struct ExpertMatrix {
    std::string_view key;
    std::string_view stacked;
    Index part;
    Index parts;
};
inline constexpr std::array<ExpertMatrix, 3> expertMatrices{{{"experts.w1", "experts.gate_up_proj", 0, 2},
                                                             {"experts.w2", "experts.down_proj", 0, 1},
                                                             {"experts.w3", "experts.gate_up_proj", 1, 2}}};

/// DeepSeek-V3 adds this buffer to its router's scores. AutoEP discards it, and so routes as if it were zero.
inline constexpr std::string_view scoreBiasKey = "gate.e_score_correction_bias";

class AutoEp {
public:
    struct Block {
        /// This is the module's name and a dot.
        std::string prefix;
        int experts = 0;
    };
    /// A name within a block.
    struct Member {
        std::size_t block = 0;
        std::string key;
    };

    /// The router is registered again under this name, unless it is empty.
    std::string routerAlias;
    /// Qwen's blocks have a gate for their shared expert, and AutoEP renames both.
    bool gatesSharedExpert = false;
    /// Under ZeRO-3, a script's own optimizer may leave the experts in the groups of the dense parameters.
    bool sharesGroups = false;

    void addBlock(std::string prefix, int experts);
    const std::vector<Block>& blocks() const { return m_blocks; }
    std::optional<Member> memberOf(std::string_view name) const;
    /// Tells whether this name of AutoEP's is that of experts, in any share.
    bool namesExperts(std::string_view name) const;
    bool repeatsRouter(std::string_view name) const;
    /// These two translate the keys of everything but the experts.
    std::string keyInModel(const std::string& key) const;
    std::string keyInRun(const std::string& key) const;

private:
    std::vector<Block> m_blocks;
    std::map<std::string, std::size_t, std::less<>> m_indices;
};

/// Until joinAutoEp(), each expert-parallel rank's share of a matrix is a tensor with this name.
std::string shareName(const std::string& name, int share);
/// Gives the builder's tensors the names and the order of transformers, and stacks the shares.
void joinAutoEp(LayoutBuilder& builder, const AutoEp& autoEp);

/// Returns the config's `model_type`, or else AutoEP's `preset_model`, or else nothing.
std::string modelTypeOf(const Layout& layout);

/// PyTorch's schedulers keep lists with an entry for each of `count` optimizer groups, and experts add groups. Entry i
/// of each list becomes its entry `origins[i]`.
py::Value withGroupsOf(const py::Value& scheduler, std::size_t count, const std::vector<std::size_t>& origins);

} // namespace shardscope::deepspeed
