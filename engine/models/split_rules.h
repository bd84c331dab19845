#pragma once

// Split rules say how tensor parallelism divides each tensor.

#include "engine/layout/layout.h"

namespace shardscope {

/// A checkpoint that we wrote keeps the rules that it was cut by under this key of its client state.
inline constexpr std::string_view storedRulesKey = "shardscope_rules";

struct SplitRule {
    Split split;
    /// A checkpoint that was cut unevenly records the width of each part on each rank.
    std::vector<std::vector<Index>> widths;
    /// A rule rests on a statement that needs no proof, the user's word, the names or conventions of a known
    /// kind of model, or only that nothing else was declared.
    enum class Basis : std::uint8_t { Declared, User, Convention, Implied } basis = Basis::Declared;
    /// `universal_checkpoint_info` describes the tensor's parts under this pattern.
    std::string partsPattern;
    /// AutoTP gives this reason if it cut the tensor in a way that it cannot describe.
    std::string undescribed;
    /// A rule from the model's config holds only if the slices join to this shape.
    std::optional<Shape> fullShape;
};

/// The user's rules go first, then those stored by us, then `universal_checkpoint_info`, and then the model's family.
class SplitRules {
public:
    /// `clientState` holds `args` and the like. The tensors may be full or one rank's slices, and must outlive this.
    /// The family of `model` covers the parameters that are not fused, as programs cut fused ones in different ways.
    SplitRules(const py::Value& clientState, const std::string& userRules, const std::vector<const Tensor*>& tensors,
               const Model* model = nullptr);
    ~SplitRules();

    SplitRule ruleFor(const Tensor& tensor) const;
    /// Refuses a rule of the user's that decides no tensor.
    void checkUserRules() const;
    bool isAutoTp() const;
    /// The size does not include padding.
    std::optional<Index> vocabularySize() const;
    /// Returns the rows that a run of that degree gives a vocabulary.
    Index paddedVocabulary(Index rows, int tp) const;
    /// Refuses a degree that would cut an attention head.
    void checkHeads(int tp) const;

private:
    struct Sources;
    std::unique_ptr<Sources> m_sources;
};

/// Tells whether the client state is that of a run under DeepSpeed's AutoTP.
bool isAutoTp(const py::Value& clientState);

/// Returns the split as a rule file spells it, without the pattern.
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
