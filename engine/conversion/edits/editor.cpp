#include "engine/conversion/edits/editor.h"

#include "engine/edits/arithmetic.h"
#include "engine/edits/borrowing.h"
#include "engine/edits/tensor_list.h"
#include "engine/formats/common/adapter_names.h"
#include "engine/formats/common/quantization.h"
#include "engine/layout/replicas.h"
#include "engine/models/model_form.h"
#include "engine/models/parameter_names.h"
#include "engine/support/text.h"

#include <fnmatch.h>

#include <unordered_set>

namespace shardscope::editing {
namespace {

/// DistributedDataParallel and PEFT's saved files also name a tensor otherwise than the model does.
std::string bareNameOf(const std::string& name) {
    const std::string bare = savedAdapterName(withoutWrappers(name));
    return bare.starts_with("module.") ? bare.substr(std::string_view("module.").size()) : bare;
}

bool isNameless(const Tensor& tensor) {
    return tensor.kind == TensorKind::Nameless;
}

void requireUsableInput(const Layout& input, const std::string& path) {
    for (const Finding& finding : input.findings) {
        const bool sparesValues = finding.code == finding::missingResumeState;
        if ((finding.severity == Severity::Error && !sparesValues) || finding.code == finding::missingRule)
            refuse("{} cannot supply values: {}", path, finding.message);
    }
    if (isQuantized(input))
        refuse("{} is quantized; `merge --dtype` writes the weights that its codes stand for", path);
}

} // namespace

Supplier::Supplier(std::string name, std::vector<Tensor> tensors, TrainingState state)
    : name(std::move(name)), tensors(std::move(tensors)), state(std::move(state)) {
    for (const Tensor& tensor : this->tensors)
        for (const std::string& each : namesOf(tensor))
            m_byName.emplace(each, &tensor);
    // Two tensors with one bare name, such as those of two adapters, are found only by their own.
    for (const Tensor& tensor : this->tensors) {
        for (const std::string& each : namesOf(tensor)) {
            const Tensor*& known = m_byName.emplace(bareNameOf(each), &tensor).first->second;
            if (known && known != &tensor && std::ranges::count(namesOf(*known), bareNameOf(each)) == 0)
                known = nullptr;
        }
    }
}

const Tensor* Supplier::find(const std::string& tensorName) const {
    auto found = m_byName.find(tensorName);
    found = found == m_byName.end() ? m_byName.find(bareNameOf(tensorName)) : found;
    return found == m_byName.end() ? nullptr : found->second;
}

const Tensor& Supplier::counterpartOf(const Tensor& ours) const {
    for (const std::string& each : namesOf(ours)) {
        const Tensor* theirs = find(each);
        if (!theirs || !theirs->bestWeights())
            continue;
        if (theirs->shape != ours.shape)
            refuse("{} has the shape {}, and {} in {}", ours.name, formatShape(ours.shape), formatShape(theirs->shape),
                   name);
        return *theirs;
    }
    refuse("{} has no {}", name, ours.name);
}

Editor::Editor(Layout stored, const CheckpointRef& checkpoint, const InputOpener& open, bool hasOwnSteps)
    : layout(std::move(stored)), checkpoint(checkpoint), hasOwnSteps(hasOwnSteps), m_open(open) {
    layout.edits.emplace();
    for (const ParameterGroup& group : layout.state.groups)
        storedStep = std::max(storedStep, group.step);
}

const Supplier& Editor::input(const std::string& name) {
    if (const auto known = m_inputs.find(name); known != m_inputs.end())
        return known->second;
    const auto given = std::ranges::find(checkpoint.inputs, name, &EditInput::name);
    if (given == checkpoint.inputs.end())
        refuse("it takes values from \"{0}\"; say where that is with --input {0}=PATH", name);
    CheckpointRef other{.path = given->path, .rules = checkpoint.rules, .model = checkpoint.model};
    std::shared_ptr<const Layout> stored = m_open(other);
    if (std::ranges::any_of(stored->tensors, isNameless) && !checkpoint.names.empty()) {
        other.names = checkpoint.names;
        stored = m_open(other);
    }
    requireUsableInput(*stored, given->path);
    pending().inputs.emplace(name, stored);
    // A run has the names that transformers has in memory, and a model's folder those that it saves.
    Layout named = *stored;
    named.model = named.model ? named.model : layout.model;
    if (isSavedModel(named) && !isSavedModel(layout))
        named = inMemoryForm(std::move(named));
    const std::string title = fmt::format("{} ({})", name, stored->location().name());
    return m_inputs.try_emplace(name, title, borrowTensors(layout, named, name + "'s "), named.state).first->second;
}

const Supplier* Editor::inputOf(const Edit& edit) {
    if (edit.from.size() > 1)
        refuse("\"from\" names one input here");
    return edit.from.empty() ? nullptr : &input(edit.from.front());
}

std::vector<Tensor*> Editor::select(const std::vector<std::string>& globs) {
    Globs matcher(globs);
    std::vector<Tensor*> tensors;
    for (Tensor& tensor : layout.tensors)
        if (matcher.match(tensor))
            tensors.push_back(&tensor);
    matcher.requireAllMatched(layout.tensors);
    return tensors;
}

void Editor::requirePlainValues(const std::vector<Tensor*>& tensors) const {
    if (const Tensor* quantized = findQuantized(layout, {tensors.begin(), tensors.end()}))
        refuse("{} is quantized, and its codes mean nothing without their scales. `merge --dtype` writes the weights "
               "that they stand for",
               quantized->name);
}

void Editor::replace(Tensor& tensor, std::string_view role, const Operand& values) {
    Content& content = tensor.content(role, values.dtype());
    if (stageCopiesOf(layout, tensor, content).size() > 1)
        refuse("several pipeline stages each train their own {}, and an edit would make them one", tensor.name);
    markRedundant(layout, content);
    content = values.content();
    content.role = role;
    pending().tensors.insert(tensor.name);
    pending().changesModel |= !role::isMoment(role);
}

void Editor::setWeights(Tensor& tensor, const Operand& values) {
    const std::string best = tensor.bestWeights()->role;
    const DType dtype = tensor.bestWeights()->dtype;
    // The mean of one operand changes its type without rounding it yet, and makes the result computed.
    const bool isReady = values.dtype() == dtype && values.content().replicas.empty();
    replace(tensor, best,
            isReady             ? values
            : isFloating(dtype) ? weightedMean({values}, {1}, dtype)
                                : roundedTo(values, dtype));
    roundMaster(tensor);
}

void Editor::roundMaster(Tensor& tensor) {
    if (const Content* weight = tensor.find(role::weight); weight && tensor.find(role::master))
        replace(tensor, role::weight, roundedTo(operandOf(tensor, role::master), weight->dtype));
}

void Editor::openOrder() {
    layout.state.groupEvidence = std::max(layout.state.groupEvidence, GroupEvidence::Members);
    pending().opensOrder = true;
}

void Editor::release(const Tensor& tensor) {
    for (const Content& content : tensor.contents)
        markRedundant(layout, content);
    pending().changesModel = true;
}

void Editor::remove(const std::function<bool(const Tensor&)>& isGone) {
    std::vector<std::size_t> kept;
    for (std::size_t position = 0; position < layout.tensors.size(); ++position)
        isGone(layout.tensors[position]) ? release(layout.tensors[position]) : kept.push_back(position);
    keepTensors(layout, kept);
}

void Editor::giveUpNamelessState() {
    if (std::ranges::none_of(layout.tensors, isNameless))
        return;
    const bool hasMasters =
        std::ranges::any_of(layout.tensors, [](const Tensor& t) { return isNameless(t) && t.find(role::master); });
    remove(isNameless);
    layout.state.groups.clear();
    warn(fmt::format("the optimizer's {}, which it saved by position, so that they cannot follow an edit. --model or "
                     "--names gives them their names",
                     hasMasters ? "fp32 masters and moments" : "moments"),
         hasMasters ? finding::unreadWeights : finding::unreadState);
}

void Editor::tell(const std::string& change, const std::vector<Tensor*>& tensors) {
    std::vector<std::string> names;
    for (const Tensor* tensor : tensors)
        names.push_back(tensor->name);
    pending().changes.push_back(names.empty() ? change : fmt::format("{}: {}", change, joinFirst(names, 3)));
}

void Editor::warn(std::string message, std::string_view code) {
    if (std::ranges::count(layout.findings, message, &Finding::message) == 0)
        layout.findings.push_back(
            {.severity = Severity::Warning, .code = std::string(code), .message = std::move(message)});
}

Globs::Globs(const std::vector<std::string>& globs) {
    for (const std::string& glob : globs)
        if (glob.find_first_of("*?[\\") == std::string::npos)
            m_exact.emplace(glob, false);
        else
            m_wild.emplace_back(glob, false);
}

bool Globs::match(const std::string& name) {
    const auto exact = m_exact.find(name);
    bool matches = exact != m_exact.end() && (exact->second = true);
    for (auto& [glob, hasMatched] : m_wild)
        if (glob == name || ::fnmatch(glob.c_str(), name.c_str(), 0) == 0)
            matches = hasMatched = true;
    return matches;
}

bool Globs::match(const Tensor& tensor) {
    bool matches = match(tensor.name);
    for (const std::string& alias : tensor.aliases)
        matches |= match(alias);
    return matches;
}

void Globs::requireAllMatched(const std::vector<Tensor>& tensors) const {
    std::vector<std::pair<std::string, bool>> all = m_wild;
    all.insert(all.end(), m_exact.begin(), m_exact.end());
    for (const auto& [glob, hasMatched] : all) {
        if (hasMatched)
            continue;
        const std::string wider = (glob.starts_with('*') ? "" : "*") + glob + (glob.ends_with('*') ? "" : "*");
        const auto near = std::ranges::find_if(
            tensors, [&](const Tensor& t) { return ::fnmatch(wider.c_str(), t.name.c_str(), 0) == 0; });
        refuse("no tensor matches '{}'. A pattern covers the entire name{}", glob,
               near != tensors.end() ? fmt::format(": '{}' would match {}", wider, near->name)
                                     : ", and `inspect --all` lists the names");
    }
}

std::vector<std::string> namesOf(const Tensor& tensor) {
    std::vector names{tensor.name};
    names.insert(names.end(), tensor.aliases.begin(), tensor.aliases.end());
    return names;
}

Operand operandOf(const Tensor& tensor, std::string_view role) {
    return {tensor, *tensor.find(role)};
}

Operand bestWeightsOf(const Tensor& tensor) {
    return {tensor, *tensor.bestWeights()};
}

bool hasMoments(const Tensor& tensor) {
    return std::ranges::any_of(tensor.contents, role::isMoment, &Content::role);
}

void requireKnownSplit(const Tensor& tensor) {
    if (tensor.split && tensor.split->kind == SplitKind::Unknown)
        refuse("no rule says how the tensor-parallel slices of {} are joined; give one with --rules", tensor.name);
}

} // namespace shardscope::editing
