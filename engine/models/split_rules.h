#pragma once

// How tensor parallelism divides each tensor. docs/formats.md describes the rule files.

#include "engine/layout/layout.h"

namespace shardscope {

/// The key among the user's own under which a checkpoint that we wrote keeps the rules that it was cut by.
inline constexpr std::string_view storedRulesKey = "shardscope_rules";

struct SplitRule {
    Split split;
    /// Of each part on each rank, where the checkpoint records uneven ones.
    std::vector<std::vector<Index>> widths;
    /// What the rule rests on: a statement that needs no proof, the user's word, the names or conventions of a known
    /// kind of model, or only that nothing else was declared.
    enum class Basis : std::uint8_t { Declared, User, Convention, Implied } basis = Basis::Declared;
    /// The pattern under which `universal_checkpoint_info` describes the tensor's parts.
    std::string partsPattern;
    /// AutoTP's reason, if it cut the tensor in a way that it cannot describe.
    std::string undescribed;
};

/// In order of precedence: the user's rules, those stored by us, `universal_checkpoint_info`, and the model's family.
class SplitRules {
public:
    /// `clientState` holds `args` and the like. The tensors may be whole or one rank's slices, and must outlive this.
    SplitRules(const py::Value& clientState, const std::string& userRules, const std::vector<const Tensor*>& tensors);
    ~SplitRules();

    SplitRule ruleFor(const Tensor& tensor) const;
    /// Refuses a rule of the user's that decides no tensor.
    void checkUserRules() const;
    /// Whether DeepSpeed's AutoTP cuts this model.
    bool isAutoTp() const;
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

/// As a rule file has it, without the pattern.
Json describeSplit(const Split& split);

// rule_template.cpp
/// Layer and expert numbers stand for any number.
std::string patternFor(const std::string& name);
std::vector<const Tensor*> namedTensorsOf(const Layout& layout);

struct RuleTemplate {
    std::string text;
    std::vector<std::string> unknown;
};
RuleTemplate ruleTemplateOf(const Layout& layout, const std::string& userRules);
/// Throws an Error that holds the rule file to fill in.
[[noreturn]] void refuseMissingRules(const Layout& layout, const std::string& userRules);

} // namespace shardscope
