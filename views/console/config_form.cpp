#include "views/console/config_form.h"

#include "engine/messages/run_config.h"
#include "engine/support/json_edit.h"
#include "engine/support/text.h"
#include "views/common/paths.h"
#include "views/common/widgets.h"

#include <QComboBox>
#include <QFormLayout>

#include <array>

namespace shardscope {
namespace {

constexpr int pretrained = 2;
constexpr std::array modelTypes{"gpt2", "llama"};

struct ModelSize {
    /// GPT-2 and Llama each have their own key.
    std::array<const char*, 2> keys;
    Index usual;
};
constexpr std::array modelSizes{
    ModelSize{{"n_layer", "num_hidden_layers"}, 2}, ModelSize{{"n_embd", "hidden_size"}, 96},
    ModelSize{{"n_head", "num_attention_heads"}, 4}, ModelSize{{"n_positions", "max_position_embeddings"}, 64},
    ModelSize{{"vocab_size", "vocab_size"}, 256}};

constexpr std::array optimizerTypes{"AdamW", "Adam", "Lamb", "OneBitAdam", "OneBitLamb", "ZeroOneAdam"};
constexpr int firstCompressing = 3;
constexpr int zeroOneAdam = 5;

/// What is no number stays text, for the check to complain of or to take for "auto".
Json valueTyped(const QString& text) {
    const QString typed = text.trimmed();
    bool isNumber = false;
    if (const qlonglong integer = typed.toLongLong(&isNumber); isNumber)
        return Index{integer};
    if (const double real = typed.toDouble(&isNumber); isNumber && !typed.contains(','))
        return real;
    return typed.isEmpty() ? Json() : Json(typed.toStdString());
}

void showText(QLineEdit& edit, const Json& value) {
    const QString text = value.isNull() ? QString() : verbatim(value.isString() ? value.string() : toText(value));
    if (!(valueTyped(edit.text()) == value) && edit.text() != text)
        edit.setText(text);
}

} // namespace

ConfigForm::ConfigForm(Workspace& workspace, std::function<void(const Edits&)> onEdit)
    : m_workspace(workspace), m_onEdit(std::move(onEdit)), m_layout(new QFormLayout(this)) {
    m_layout->setContentsMargins(0, 0, 6, 0);
    m_layout->setHorizontalSpacing(14);
    m_layout->setVerticalSpacing(4);
    addModel();
    addTraining();
    addParallelism();
}

void ConfigForm::addModel() {
    addHeading(tr("MODEL AND DATA"));
    addChoice(
        tr("Model"), "model.model_type", {"GPT-2", "Llama", tr("Hugging Face folder")}, [this] { return family(); },
        [this](int chosen) { return changeFamily(chosen); });
    addPath(tr("Folder"), "model", true, [this] { return family() == pretrained; });
    for (std::size_t size = 0;
         const QString& label : {tr("Layers"), tr("Width"), tr("Heads"), tr("Positions"), tr("Vocabulary")})
        addSize(label, size++);
    addPath(tr("Training data"), "data.train", false);
    addNumber(tr("Sequence length"), "data.sequence_length", tr("all positions"));
}

void ConfigForm::addTraining() {
    addHeading(tr("TRAINING"));
    addNumber(tr("Steps"), "steps");
    addNumber(tr("Save every"), "save_interval", tr("only at the end"));
    addNumber(tr("Batch"), "train_batch_size");
    addNumber(tr("Micro-batch"), "train_micro_batch_size_per_gpu", tr("batch / ranks"));
    addChoice(
        tr("Optimizer"), "optimizer.type", {"AdamW", "Adam", "LAMB", "1-bit Adam", "1-bit LAMB", "0/1 Adam"},
        [this] { return optimizer(); }, [this](int chosen) { return changeOptimizer(chosen); });
    addNumber(tr("Learning rate"), "optimizer.params.lr", "0.001");
    addNumber(tr("Warm-up steps"), "scheduler.params.warmup_num_steps", "1000",
              [this] { return !value("scheduler").isNull(); });
    addNumber(tr("Freeze step"), "optimizer.params.freeze_step", "100000",
              [this] { return optimizer() >= firstCompressing && optimizer() != zeroOneAdam; });
    addNumber(tr("Freeze step"), "optimizer.params.var_freeze_step", "100000",
              [this] { return optimizer() == zeroOneAdam; });
}

void ConfigForm::addParallelism() {
    addHeading(tr("MEMORY AND PARALLELISM"));
    constexpr auto stage = "zero_optimization.stage";
    addChoice(
        tr("ZeRO stage"), stage,
        {tr("0: nothing split"), tr("1: optimizer"), tr("2: and gradients"), tr("3: and weights")},
        [this] { return value(stage).isNumber() ? static_cast<int>(std::clamp(value(stage).number(), -1.0, 4.0)) : 0; },
        [](int chosen) { return Edits{{std::string(stage), chosen}}; });
    const auto on = [this](std::string_view key) { return value(key) == Json(true); };
    addChoice(
        tr("Precision"), "bf16.enabled", {"fp32", "bf16", "fp16"},
        [on] { return on("fp16.enabled")   ? 2
                      : on("bf16.enabled") ? 1
                                           : 0; },
        [on](int chosen) {
            Edits edits;
            for (const auto& [key, wanted] : {std::pair{"bf16.enabled", chosen == 1}, {"fp16.enabled", chosen == 2}})
                if (wanted != on(key))
                    edits.emplace_back(key, wanted);
            return edits;
        });
    addChoice(
        tr("Activations"), "activation_checkpointing", {tr("Keep"), tr("Recompute")},
        [on] { return on("activation_checkpointing") || on("activation_checkpointing.enabled") ? 1 : 0; },
        [](int chosen) { return Edits{{"activation_checkpointing.enabled", chosen == 1}}; });
    addNumber(tr("Experts"), "moe.num_experts", tr("none"), [this] { return family() != pretrained; });
    addNumber(tr("Expert parallelism"), "moe.ep_size", "1", [this] { return !value("moe").isNull(); });
}

void ConfigForm::addHeading(const QString& title) {
    QLabel* label = makeLabel(title, "caption");
    label->setContentsMargins(0, m_fields.empty() ? 0 : 10, 0, 0);
    m_layout->addRow(label);
}

void ConfigForm::addField(const QString& label, Field field) {
    field.input->setObjectName(qt(field.key()));
    m_layout->addRow(label, field.row);
    m_fields.push_back(std::move(field));
}

void ConfigForm::addNumberField(const QString& label, std::function<std::string()> key, const QString& placeholder,
                                Condition applies) {
    auto* edit = new QLineEdit;
    edit->setPlaceholderText(placeholder);
    connect(edit, &QLineEdit::textEdited, this, [this, key](const QString& text) {
        // A mixture without a number of experts is none.
        const bool dense = key() == "moe.num_experts" && text.isEmpty();
        m_onEdit({{dense ? "moe" : key(), valueTyped(text)}});
    });
    addField(label, {key, edit, edit, [edit](const Json& shown) { showText(*edit, shown); }, std::move(applies)});
}

void ConfigForm::addNumber(const QString& label, const std::string& key, const QString& placeholder,
                           Condition applies) {
    addNumberField(label, [key] { return key; }, placeholder, std::move(applies));
}

void ConfigForm::addSize(const QString& label, std::size_t size) {
    addNumberField(
        label, [this, size] { return std::string("model.") + modelSizes[size].keys[family() == 1 ? 1 : 0]; },
        tr("as in transformers"), [this] { return family() != pretrained; });
}

void ConfigForm::addPath(const QString& label, const std::string& key, bool folder, Condition applies) {
    auto* field = new PathField(m_workspace, qt(key), label, folder ? PathChoice::Folder : PathChoice::File);
    const auto fullKey = [this, key] { return key == "model" && value(key).isObject() ? "model.pretrained" : key; };
    const auto send = [this, field, fullKey] {
        if (!(value(fullKey()) == Json(field->path())))
            m_onEdit({{fullKey(), field->path()}});
    };
    connect(field->edit(), &QLineEdit::textEdited, this, send);
    connect(field->edit(), &QLineEdit::editingFinished, this, send);
    const auto show = [field](const Json& shown) {
        if (const std::string path = shown.isString() ? shown.string() : ""; path != field->path())
            field->edit()->setText(verbatim(path));
    };
    addField(label, {fullKey, field, field->edit(), show, std::move(applies)});
}

void ConfigForm::addChoice(const QString& label, const std::string& key, const QStringList& items,
                           std::function<int()> current, std::function<Edits(int)> edits) {
    QComboBox* box = makeChoice(qt(key), items, [this, current, edits = std::move(edits)](int chosen) {
        if (chosen != current())
            m_onEdit(edits(chosen));
    });
    addField(label,
             {[key] { return key; }, box, box, [box, current](const Json&) { box->setCurrentIndex(current()); }});
}

const Json& ConfigForm::value(std::string_view key) const {
    return configValue(m_config, key);
}

std::string ConfigForm::word(std::string_view key) const {
    return value(key).isString() ? lowerCase(value(key).string()) : "";
}

int ConfigForm::family() const {
    if (value("model").isString() || !value("model.pretrained").isNull())
        return pretrained;
    const std::string type = word("model.model_type");
    return type == modelTypes[0] ? 0 : type == modelTypes[1] ? 1 : -1;
}

int ConfigForm::optimizer() const {
    const auto found = std::ranges::find(optimizerTypes, word("optimizer.type"), lowerCase);
    return found != optimizerTypes.end()      ? static_cast<int>(found - optimizerTypes.begin())
           : value("optimizer.type").isNull() ? 0
                                              : -1;
}

ConfigForm::Edits ConfigForm::changeFamily(int chosen) const {
    if (chosen == pretrained)
        return {{"model", ""}};
    const auto to = static_cast<std::size_t>(chosen);
    Edits edits{{"model", Json(Json::Object())}, {"model.model_type", modelTypes[to]}};
    Index width = 0;
    for (const ModelSize& size : modelSizes) {
        const Json& old = value("model")[size.keys[1 - to]];
        const Index kept = old.isInteger() ? old.integer() : size.usual;
        edits.emplace_back(std::string("model.") + size.keys[to], kept);
        width = &size == &modelSizes[1] ? kept : width;
    }
    if (chosen == 1)
        edits.emplace_back("model.intermediate_size", width / 3 * 8);
    return edits;
}

ConfigForm::Edits ConfigForm::changeOptimizer(int chosen) const {
    const Json& steps = value("steps");
    Json freeze =
        value(optimizer() == zeroOneAdam ? "optimizer.params.var_freeze_step" : "optimizer.params.freeze_step");
    const Json& warmup = value("scheduler.params.warmup_num_steps");
    // "auto" is a tenth of the steps, which ends before the usual freeze.
    const Index unstated = warmup.isNull() && !value("scheduler").isNull() ? SchedulerConfig().warmupNumSteps : 0;
    if (freeze.isNull() && steps.isInteger())
        freeze = usualFreezeStep(steps.integer(), warmup.isInteger() ? warmup.integer() : unstated);
    return {{"optimizer.type", optimizerTypes[static_cast<std::size_t>(chosen)]},
            {"optimizer.params.freeze_step", chosen >= firstCompressing && chosen != zeroOneAdam ? freeze : Json()},
            {"optimizer.params.var_freeze_step", chosen == zeroOneAdam ? freeze : Json()}};
}

void ConfigForm::setConfig(Json config) {
    m_config = std::move(config);
    for (const Field& field : m_fields) {
        field.show(value(field.key()));
        m_layout->setRowVisible(field.row, !field.applies || field.applies());
    }
}

void ConfigForm::setFindings(const std::vector<Finding>& findings) {
    for (const Field& field : m_fields) {
        const auto found = std::ranges::find_if(findings, [&](const Finding& finding) {
            return finding.severity != Severity::Note && finding.key == field.key();
        });
        const bool fine = found == findings.end();
        field.input->setToolTip(toolTipText({qt(fine ? field.key() : found->message)}));
        const QString outline =
            fine ? QString()
                 : QString("QLineEdit, QComboBox { border-color: %1; }").arg(colourOf(toneOf(found->severity)).name());
        if (field.input->styleSheet() != outline)
            field.input->setStyleSheet(outline);
    }
}

} // namespace shardscope
