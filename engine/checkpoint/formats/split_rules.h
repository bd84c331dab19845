#pragma once

// How tensor parallelism divides each tensor. docs/formats.md describes the rule files.

#include "engine/checkpoint/layout.h"

namespace shardscope {

/// The key among the user's own under which a checkpoint that we wrote keeps the rules that it was cut by.
inline constexpr std::string_view storedRulesKey = "shardscope_rules";

struct SplitRule {
    Split split;
    /// Of each part on each rank, where the checkpoint records uneven ones.
    std::vector<std::vector<Index>> widths;
};

/// In order of precedence: the user's rules, those stored by us, `universal_checkpoint_info`, and the model's family.
class SplitRules {
public:
    /// `clientState` holds `args` and the like. The tensors may be whole or one rank's slices, and must outlive this.
    SplitRules(const py::Value& clientState, const std::string& userRules, const std::vector<const Tensor*>& tensors);
    ~SplitRules();

    SplitRule ruleFor(const Tensor& tensor) const;
    /// Without padding, if known.
    std::optional<Index> vocabularySize() const;
    /// The rows that a job of that degree gives a vocabulary.
    Index paddedVocabulary(Index rows, int tp) const;
    /// Refuses a degree that would cut an attention head.
    void checkHeads(int tp) const;

private:
    struct Sources;
    std::unique_ptr<Sources> m_sources;
};

std::vector<const Tensor*> namedTensorsOf(const Layout& layout);

struct RuleTemplate {
    std::string text;
    std::vector<std::string> unknown;
};
RuleTemplate ruleTemplateOf(const Layout& layout, const std::string& userRules);
/// Throws an Error that holds the rule file to fill in.
[[noreturn]] void refuseMissingRules(const Layout& layout, const std::string& userRules);

} // namespace shardscope
