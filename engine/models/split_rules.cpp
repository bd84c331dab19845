#include "engine/models/split_rules.h"

#include "engine/models/model.h"
#include "engine/models/pattern_set.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <map>
#include <unordered_map>

namespace shardscope {
namespace {

constexpr std::string_view unsupportedKey = "autotp_unsupported_parameter_patterns";

using Pattern = std::shared_ptr<const RE2>;

Pattern compile(const std::string& text) {
    auto pattern = std::make_shared<const RE2>(text, RE2::Quiet);
    if (!pattern->ok())
        refuse("the pattern '{}' cannot be used: {}", text, pattern->error());
    return pattern;
}

struct Entry {
    Pattern pattern;
    SplitRule rule;
    /// If this names a sibling, the rule applies only to a tensor with twice as many rows as that has columns.
    std::string gatedBefore;
    /// A rule that describes the tensor in another shape has this product of sizes before its split axis.
    std::optional<Index> leadingElements;
};

/// Rules in the order in which they are tried.
struct Entries {
    Entries() = default;
    explicit Entries(std::vector<Entry> entries) : all(std::move(entries)) {
        std::vector<std::string> texts;
        for (const Entry& entry : all)
            texts.push_back(entry.pattern->pattern());
        patterns = PatternSet(texts);
    }

    std::vector<Entry> all;
    PatternSet patterns;
};

const py::Value& settingOf(const py::Value& clientState, std::string_view name) {
    const py::Value* inArgs = clientState["args"].find(name);
    return inArgs ? *inArgs : clientState[name];
}

std::optional<Index> positive(const py::Value& value) {
    return value.kind() == py::Kind::Int && value.integer() > 0 ? std::optional(value.integer()) : std::nullopt;
}

/// A name holds if that setting is true; an object if each setting has one of the listed values.
bool holds(const Json& condition, const py::Value& clientState) {
    if (condition == Json("fewer_kv_heads")) {
        const std::optional<Index> keyHeads = positive(settingOf(clientState, "num_kv_heads"));
        return keyHeads && keyHeads < positive(settingOf(clientState, "num_attention_heads"));
    }
    if (condition.isString())
        return settingOf(clientState, condition.string()).truth();
    return condition.isNull() || std::ranges::all_of(condition.object(), [&](const auto& member) {
               const py::Value& setting = settingOf(clientState, member.first);
               return std::ranges::any_of(member.second.array(), [&](const Json& choice) {
                   return choice.isNumber() ? setting.isNumber() && setting.number() == choice.number()
                                            : py::describe(setting) == choice;
               });
           });
}

/// Returns nothing for a rule that is still to be filled in, or whose condition does not hold.
std::optional<Entry> entryOf(const Json& json, const py::Value& clientState) try {
    refuseUnknownKeys(json, {"pattern", "split", "parts", "vocabulary", "if", "if_gated", "equal_slices", "shape"});
    const Json& kind = json["split"];
    if (kind == Json("?") || !holds(json["if"], clientState))
        return std::nullopt;
    Entry entry{compile(json["pattern"].string())};
    Split& split = entry.rule.split;
    const std::map<std::string, SplitKind> copies{
        {"replicated", SplitKind::Replicated}, {"average", SplitKind::Average}, {"sum", SplitKind::Sum}};
    if (kind.isString() && copies.contains(lowerCase(kind.string()))) {
        split.kind = copies.at(lowerCase(kind.string()));
    } else {
        const std::optional<Index> axis = kind.isString()   ? parseIndex(kind.string())
                                          : kind.isNumber() ? std::optional(kind.integer())
                                                            : std::nullopt;
        if (!axis || *axis < 0 || *axis > 63)
            refuse(R"("split" must be an axis such as 0 or 1, "replicated", "average" or "sum")");
        split = {SplitKind::Axis, static_cast<int>(*axis)};
    }
    for (const Json& part : json["parts"].isNull() ? Json::Array() : json["parts"].array()) {
        const std::optional<Index> size =
            positive(part.isString() ? settingOf(clientState, part.string()) : py::Value(part.integer()));
        if (!size)
            refuse(R"("parts" must be positive numbers, or the names of such settings in the checkpoint's args)");
        split.parts.push_back(*size);
    }
    split.vocabulary = !json["vocabulary"].isNull() && json["vocabulary"].boolean();
    if (json["equal_slices"].isNull() || !json["equal_slices"].boolean())
        entry.rule.basis = SplitRule::Basis::User;
    entry.gatedBefore = json["if_gated"].isNull() ? "" : json["if_gated"].string();
    return entry;
} catch (const Error& error) {
    refuse("the rule {}: {}", toText(json), error.what());
}

struct RuleFile {
    Entries entries;
    std::optional<Index> vocabularySize;
    std::optional<Index> vocabularyMultiple;
};

RuleFile ruleFileOf(const Json& json, const py::Value& clientState) {
    refuseUnknownKeys(json, {"version", "rules", "vocabulary_size", "vocabulary_multiple", "family", "detect"});
    if (!json["version"].isNull() && json["version"].integer() != 1)
        refuse("the rules have version {}, and this Shardscope reads version 1", json["version"].integer());
    if (!json["rules"].isArray())
        refuse(R"(the rules must have a list under "rules")");
    RuleFile file{{},
                  fromJson<std::optional<Index>>(json["vocabulary_size"]),
                  fromJson<std::optional<Index>>(json["vocabulary_multiple"])};
    if (file.vocabularySize.value_or(1) < 1 || file.vocabularyMultiple.value_or(1) < 1)
        refuse("the rules' vocabulary_size and vocabulary_multiple must be at least 1");
    std::vector<Entry> entries;
    for (const Json& rule : json["rules"].array())
        if (std::optional<Entry> entry = entryOf(rule, clientState))
            entries.push_back(std::move(*entry));
    file.entries = Entries(std::move(entries));
    return file;
}

/// DeepSpeed's patterns are anchored at the start only.
Pattern compileStart(const py::Value& pattern) {
    return compile("(?:" + pattern.string() + ")(?s:.*)");
}

void addSubParameters(std::vector<Entry>& entries, const py::Value& description, const py::Value& info) {
    const py::List& shape = description.at("shape").elements();
    const Index axis = description.at("partition_dim").integer();
    if (axis < 0 || axis >= std::ssize(shape))
        refuse("a sub-parameter is split on axis {} of {}", axis, shape.size());
    Entry entry{.rule = {{SplitKind::Axis, static_cast<int>(axis)}}, .leadingElements = 1};
    for (Index before = 0; before < axis; ++before)
        entry.leadingElements = checkedMultiply(*entry.leadingElements, shape[before].integer());
    const py::Value& version = info["universal_checkpoint_version"];
    if (shape[axis].isSequence())
        for (const py::Value& size : shape[axis].elements())
            entry.rule.split.parts.push_back(size.integer());
    else if (!version.isNumber() || version.number() < 0.4)
        entry.rule.split.parts.assign(std::clamp<Index>(shape[axis].integer(), 1, 1 << 16), 1);
    for (const py::Value& pattern : description.at("patterns").elements()) {
        Entry& added = entries.emplace_back(entry);
        added.pattern = compileStart(pattern);
        added.rule.partsPattern = pattern.string();
        if (const py::Value& widths = info["sub_param_shard_widths"][pattern.string()]; widths.isSequence())
            for (const py::Value& part : widths.elements())
                added.rule.widths.push_back(fromJson<Shape>(py::describe(part)));
    }
}

std::vector<Entry> entriesOfInfo(const py::Value& info) {
    std::vector<Entry> entries;
    const auto listed = [&](std::string_view key) {
        return info[key].isSequence() ? info[key].elements() : py::List();
    };
    const auto add = [&](std::string_view key, const Split& split) {
        for (const py::Value& pattern : listed(key))
            entries.push_back({compileStart(pattern), {split}});
    };
    if (info[unsupportedKey].isMapping())
        for (const auto& [pattern, reason] : info[unsupportedKey].items())
            entries.push_back({compileStart(pattern), {.undescribed = reason.string()}});
    add("tp_replicated_parameter_patterns", {SplitKind::Replicated});
    add("parameter_to_average_patterns", {SplitKind::Average});
    add("parameter_with_2_sub_params_cat_dim_0", {SplitKind::Axis, 0, {1, 1}});
    for (const py::Value& description : listed("parameter_with_sub_params"))
        addSubParameters(entries, description, info);
    add("parameter_with_row_parallelism_patterns", {SplitKind::Axis, 1});
    return entries;
}

/// A fused [A, parts, B] view of a tensor stored as [A x parts, B] repeats its parts A times.
SplitRule inStoredShape(const Entry& entry, const Shape& shape) {
    SplitRule rule = entry.rule;
    if (!entry.leadingElements)
        return rule;
    Index repeats = *entry.leadingElements;
    int axis = 0;
    for (; repeats > 1 && axis + 1 < std::ssize(shape) && shape[axis] > 0 && repeats % shape[axis] == 0; ++axis)
        repeats /= shape[axis];
    if (repeats < 1 || repeats > 1 << 16)
        return {};
    rule.split.axis = axis;
    if (rule.split.parts.empty())
        rule.split.parts = {1};
    for (const SplitRule once = rule; repeats > 1; --repeats) {
        rule.split.parts.insert(rule.split.parts.end(), once.split.parts.begin(), once.split.parts.end());
        rule.widths.insert(rule.widths.end(), once.widths.begin(), once.widths.end());
    }
    return rule;
}

} // namespace

struct SplitRules::Sources {
    py::Value clientState;
    /// The user's rules, which may be empty, come before the stored ones.
    std::vector<RuleFile> given;
    Entries info;
    /// An info whose patterns match nothing is about other names, and implies nothing about these.
    bool infoApplies = false;
    Entries infoVocabulary;
    Entries family;
    Entries ofModel;
    std::unordered_map<std::string_view, const ParameterSpec*> parameters;
    std::vector<const Tensor*> all;
    std::unordered_map<std::string_view, const Tensor*> tensors;

    bool isGated(const Tensor& tensor, const std::string& sibling) const {
        std::vector<std::string> parts = split(tensor.name, '.');
        parts.resize(parts.size() - std::min<std::size_t>(parts.size(), 2));
        parts.push_back(sibling);
        const auto found = tensors.find(join(parts, "."));
        return found != tensors.end() && found->second->shape.size() == 2 && !tensor.shape.empty() &&
               tensor.shape[0] == 2 * found->second->shape[1];
    }

    const Entry* match(const Entries& entries, const Tensor& tensor, const std::string& name) const {
        for (const int position : entries.patterns.matches(name))
            if (const Entry& entry = entries.all[position];
                entry.gatedBefore.empty() || isGated(tensor, entry.gatedBefore))
                return &entry;
        return nullptr;
    }

    const Entry* match(const Entries& entries, const Tensor& tensor) const {
        return match(entries, tensor, tensor.name);
    }

    /// People may know a tied weight by any of its names.
    const Entry* matchAnyName(const Entries& entries, const Tensor& tensor) const {
        const Entry* entry = match(entries, tensor);
        for (const std::string& alias : tensor.aliases)
            entry = entry ? entry : match(entries, tensor, alias);
        return entry;
    }

    void readInfo(const py::Value& saved) try {
        info = Entries(entriesOfInfo(saved));
        std::vector<Entry> vocabularies;
        if (const py::Value& patterns = saved["vocabulary_parameter_patterns"]; patterns.isSequence())
            for (const py::Value& pattern : patterns.elements())
                vocabularies.push_back({compileStart(pattern)});
        infoVocabulary = Entries(std::move(vocabularies));
    } catch (const Error&) {
        // RE2 lacks Python's look-arounds. Half of the rules would be worse than none, which asks the user.
        info = infoVocabulary = {};
    }

    void readModel(const Model& model) {
        for (const auto& [key, value] : model.spec->settings.object())
            if (value.isInteger() && !clientState.find(key))
                clientState = (clientState.isMapping() ? clientState : py::makeDict()).with(key, value.integer());
        ofModel = ruleFileOf(model.family->ruleFile, clientState).entries;
        for (const ParameterSpec& parameter : model.spec->parameters) {
            parameters.emplace(parameter.name, &parameter);
            for (const std::string& alias : parameter.aliases)
                parameters.emplace(alias, &parameter);
        }
    }

    void chooseFamily() {
        for (const Family& candidate : families()) {
            const Pattern detect = candidate.detect.empty() ? nullptr : compile(candidate.detect);
            const auto matches = [&](const Tensor* tensor) { return RE2::FullMatch(tensor->name, *detect); };
            if (detect && std::ranges::any_of(all, matches)) {
                family = ruleFileOf(candidate.ruleFile, clientState).entries;
                return;
            }
        }
    }
};

SplitRules::SplitRules(const py::Value& clientState, const std::string& userRules,
                       const std::vector<const Tensor*>& tensors, const Model* model)
    : m_sources(std::make_unique<Sources>(Sources{clientState})) {
    if (model && model->spec)
        m_sources->readModel(*model);
    m_sources->all = tensors;
    for (const Tensor* tensor : tensors)
        m_sources->tensors.emplace(tensor->name, tensor);
    for (const std::string& text :
         {userRules, clientState[storedRulesKey].isString() ? clientState[storedRulesKey].string() : ""})
        // Stored rules are a copy of the user's file, which may begin with a byte-order mark.
        m_sources->given.push_back(
            text.empty() ? RuleFile() : ruleFileOf(parseJson(decodeText(text), "the rules"), m_sources->clientState));
    for (Entry& stored : m_sources->given.back().entries.all) // The checkpoint was cut by them.
        stored.rule.basis = SplitRule::Basis::Declared;
    m_sources->readInfo(clientState["universal_checkpoint_info"]);
    m_sources->infoApplies =
        std::ranges::any_of(tensors, [&](const Tensor* tensor) { return m_sources->match(m_sources->info, *tensor); });
    m_sources->chooseFamily();
}

SplitRules::~SplitRules() = default;

SplitRule SplitRules::ruleFor(const Tensor& tensor) const {
    const Sources& sources = *m_sources;
    for (const RuleFile& file : sources.given)
        if (const Entry* entry = sources.matchAnyName(file.entries, tensor))
            return entry->rule;
    SplitRule rule;
    if (const Entry* declared = sources.match(sources.info, tensor)) {
        rule = inStoredShape(*declared, tensor.shape);
    } else if (sources.infoApplies && sources.clientState["universal_checkpoint_info"].find(unsupportedKey)) {
        // AutoTP declares every parameter but the column-parallel ones, and leaves buffers alone.
        rule.split.kind =
            tensor.kind == TensorKind::Buffer || tensor.shape.empty() ? SplitKind::Replicated : SplitKind::Axis;
        rule.basis = SplitRule::Basis::Convention;
    } else if (const auto parameter = sources.parameters.find(tensor.name); parameter != sources.parameters.end()) {
        if (const Entry* entry = sources.match(sources.ofModel, tensor); entry && entry->rule.split.parts.empty())
            rule = {.split = entry->rule.split,
                    .basis = SplitRule::Basis::Convention,
                    .fullShape = parameter->second->shape};
        rule.split.vocabulary = false;
    } else if (const Entry* usual = sources.match(sources.family, tensor)) {
        rule = usual->rule;
        rule.basis = SplitRule::Basis::Convention;
    } else if (sources.infoApplies && tensor.kind != TensorKind::Buffer && !tensor.shape.empty() &&
               lowerCase(tensor.name).find("norm") == std::string::npos) {
        // The info leaves axis 0 implied. It says nothing of buffers, and an undeclared norm is an oversight.
        rule.split.kind = SplitKind::Axis;
        rule.basis = SplitRule::Basis::Implied;
    }
    // AutoTP pads nothing, and calls any matrix with "embed" in its name a vocabulary.
    rule.split.vocabulary = (rule.split.vocabulary || sources.match(sources.infoVocabulary, tensor)) && !isAutoTp();
    return rule;
}

void SplitRules::checkUserRules() const {
    const Entries& entries = m_sources->given.front().entries;
    std::vector<std::vector<const Tensor*>> matched(entries.all.size());
    for (const Tensor* tensor : m_sources->all)
        for (std::size_t name = 0; name <= tensor->aliases.size(); ++name)
            for (const int position : entries.patterns.matches(name == 0 ? tensor->name : tensor->aliases[name - 1]))
                matched[position].push_back(tensor);
    for (const Entry& entry : entries.all) {
        const Entry* overruling = nullptr;
        const auto takesEffect = [&](const Tensor* tensor) {
            overruling = m_sources->matchAnyName(entries, *tensor);
            return !overruling || overruling >= &entry ||
                   describeSplit(overruling->rule.split) == describeSplit(entry.rule.split);
        };
        if (std::ranges::any_of(matched[&entry - entries.all.data()], takesEffect))
            continue;
        if (overruling)
            refuse("the rule for '{}' never applies, as the rule for '{}' before it matches first; put it before that",
                   entry.pattern->pattern(), overruling->pattern->pattern());
        refuse("the rule for '{}' matches no tensor. A pattern must match a whole name{}; correct it or remove it",
               entry.pattern->pattern(), m_sources->all.empty() ? "" : ", such as " + m_sources->all.back()->name);
    }
}

bool SplitRules::isAutoTp() const {
    return shardscope::isAutoTp(m_sources->clientState);
}

bool isAutoTp(const py::Value& clientState) {
    return clientState["universal_checkpoint_info"].find(unsupportedKey) ||
           positive(clientState["ds_config"]["tensor_parallel"]["autotp_size"]);
}

std::optional<Index> SplitRules::vocabularySize() const {
    for (const RuleFile& file : m_sources->given)
        if (file.vocabularySize)
            return file.vocabularySize;
    for (const std::string_view key : {"universal_checkpoint_info", "checkpoint_info"})
        if (const std::optional<Index> size = positive(m_sources->clientState[key]["original_vocab_size"]))
            return size;
    return std::nullopt;
}

Index SplitRules::paddedVocabulary(Index rows, int tp) const {
    for (const RuleFile& file : m_sources->given)
        if (file.vocabularyMultiple)
            return roundUp(rows, checkedMultiply(*file.vocabularyMultiple, tp));
    if (const std::optional<Index> fixed = positive(settingOf(m_sources->clientState, "pad_vocab_size_to")))
        return std::max(rows, *fixed);
    return roundUp(
        rows,
        checkedMultiply(positive(settingOf(m_sources->clientState, "make_vocab_size_divisible_by")).value_or(1), tp));
}

void SplitRules::checkHeads(int tp) const {
    const py::Value& state = m_sources->clientState;
    for (const std::string_view key :
         {"num_attention_heads", "num_key_value_heads", "num_kv_heads", "num_query_groups"}) {
        const bool counts = key != "num_query_groups" || settingOf(state, "group_query_attention").truth();
        if (const std::optional<Index> heads = positive(settingOf(state, key)); counts && heads && *heads % tp != 0)
            refuse("--tp {} does not divide the model's {}, which is {}", tp, key, *heads);
    }
}

Json describeSplit(const Split& split) {
    Json json;
    json.set("split", split.kind == SplitKind::Axis      ? Json(split.axis)
                      : split.kind == SplitKind::Unknown ? Json("?")
                                                         : toJson(split.kind));
    if (split.parts.size() > 1)
        json.set("parts", toJson(split.parts));
    if (split.vocabulary)
        json.set("vocabulary", true);
    return json;
}

} // namespace shardscope
