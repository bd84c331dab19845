#include "views/conversion/conversion_form.h"

#include "engine/support/text.h"
#include "views/inspector/parts.h"

#include <QButtonGroup>
#include <QCheckBox>
#include <QComboBox>
#include <QFormLayout>
#include <QRegularExpression>
#include <QSpinBox>

namespace shardscope {
namespace {

// These follow the order of the lists on screen.
const QStringList endings{".safetensors", ".pt", ""};
const QStringList transformerImpls{"", "transformer_engine", "local"};
const QStringList dtypes{"", "fp32", "bf16", "fp16"};

std::optional<Index> bytesIn(const QLineEdit& field) {
    const std::string text = field.text().trimmed().toStdString();
    return text.empty() ? std::nullopt : std::optional(parseBytes(text));
}

std::optional<Index> elementsIn(const QLineEdit& field) {
    const std::string text = field.text().trimmed().toStdString();
    if (text.empty())
        return {};
    try {
        return parseJson(text, {}).integer();
    } catch (const Error&) {
        refuse("a group's size is a number of elements, such as 1e9, not '{}'", text);
    }
}

std::vector<std::string> wordsIn(const QLineEdit& field) {
    std::vector<std::string> words;
    for (const QString& word : field.text().simplified().split(' ', Qt::SkipEmptyParts))
        words.push_back(word.toStdString());
    return words;
}

} // namespace

ConversionForm::ConversionForm(Workspace& workspace, std::function<void()> onChanged)
    : m_onChanged(std::move(onChanged)), m_workspace(workspace), m_rows(new QFormLayout),
      m_place(workspace, [this] { changed(); }), m_ranks(makeDegree("writers")) {
    auto* modes = new QButtonGroup(this);
    const auto makeMode = [&](const char* name, const QString& text) {
        QPushButton* button = named(name, makeButton(text, [this] { changed(); }));
        button->setCheckable(true);
        modes->addButton(button);
        return button;
    };
    m_reshape = makeMode("mode_reshape", tr("Reshape"));
    m_merge = makeMode("mode_merge", tr("Merge"));
    m_reshape->setToolTip(tr("A checkpoint that resumes on other ranks"));
    m_merge->setToolTip(tr("Full tensors, for inference or sharing"));

    m_rows->setVerticalSpacing(8);
    m_rows->setHorizontalSpacing(12);
    m_like = makePath("like", tr("Match a checkpoint"), PathChoice::Folder,
                      tr("A checkpoint that the loading run saved. It gives the format, sizes, precision and groups."));
    m_like->edit()->setPlaceholderText(tr("Optional"));
    m_rows->addRow(tr("Format"), m_format = makeList("format", {tr("As it is")}));
    for (const ParallelAxis& axis : parallelAxes)
        m_rows->addRow(qt(axis.description), m_degrees.emplace_back(makeDegree(std::string(axis.key).c_str())));
    m_rows->addRow(tr("ZeRO stage"), m_stage = makeList("zero_stage", {tr("As it is"), "0", "1", "2", "3"}));
    m_rows->addRow(tr("Precision"), m_precision = makeList("precision", QStringList{tr("As it is")} + dtypes.mid(1)));
    m_rows->addRow(tr("Write"), m_container = makeList("container", {tr("One safetensors file"), tr("One PyTorch file"),
                                                                     tr("Hugging Face folder")}));
    m_rows->addRow(tr("Precision"), m_dtype = makeList("dtype", QStringList{tr("Full")} + dtypes.mid(1)));
    m_dtype->setToolTip(tr("Full precision is fp32, and leaves a quantized model as it is. A type dequantizes it."));
    m_rows->addRow(tr("Largest shard"), m_maxShardSize = makeField("max_shard_size", tr("such as 5GB")));
    m_rows->addRow(m_optimizer = makeSwitch("optimizer", tr("With the optimizer's moments")));
    m_rows->addRow(m_trainableOnly = makeSwitch("trainable_only", tr("Only trainable parameters")));
    m_rows->addRow(m_dropTied = makeSwitch("drop_tied", tr("Tied weights under one name only")));

    m_destination = new PathField(workspace, "destination", tr("Destination"), PathChoice::NewName);
    connect(m_destination->edit(), &QLineEdit::textEdited, this, [this] {
        m_destinationChosen = true;
        changed();
    });
    QLabel* heading = makeLabel(tr("Destination"));
    heading->setContentsMargins(0, 8, 0, 0);
    m_rows->addRow(heading);
    m_rows->addRow(m_destination);
    m_rows->addRow(m_force = makeSwitch("force", tr("Replace the checkpoint there")));

    m_more = named("more", makeButton({}, [this] { showRows(); }, "link"));
    m_more->setCheckable(true);
    m_rows->addRow(row({m_more, Stretch{}}));
    m_rows->addRow(tr("Stage borders"), m_partition = makeField("partition", "uniform, 0,3,7"));
    m_rows->addRow(tr("Sub-group size"), m_subGroupSize = makeField("sub_group_size", tr("elements")));
    m_rows->addRow(tr("Largest group"), m_maxGroupSize = makeField("max_group_size", tr("elements")));
    m_rows->addRow(tr("MiCS shard size"), m_micsShardSize = makeField("mics_shard_size", tr("ranks")));
    m_rows->addRow(m_plain = makeSwitch("plain", tr("Without MiCS, ZeRO++ or AutoEP")));
    m_rows->addRow(tr("Layers"), m_transformerImpl = makeList("transformer_impl",
                                                              {tr("As it is"), tr("Transformer Engine"), tr("Local")}));
    m_transformerImpl->setToolTip(tr("The --transformer-impl of the Megatron run that loads it"));
    m_rows->addRow(m_keepNames = makeSwitch("keep_names", tr("Keep Megatron's names")));
    m_rows->addRow(tr("Hyperparameters"), m_hyperparameters = makeField("set", "lr=1e-5 eps=1e-8"));
    m_hyperparameters->setToolTip(tr("For a source that records none: lr, betas, eps and weight_decay"));
    m_model = makePath("model", tr("Model's config"), PathChoice::Folder,
                       tr("The folder with config.json or adapter_config.json, if none lies beside the checkpoint"));
    m_base = makePath("base", tr("Base model"), PathChoice::Folder,
                      tr("It supplies the frozen weights that were not saved"));
    m_names = makePath("names", tr("Parameter names"), PathChoice::File,
                       tr("A JSON file with the names in each of the optimizer's groups, in order"));
    m_rows->addRow(tr("If copies differ"),
                   m_replicas = makeList("replicas", {tr("Stop"), tr("Take the first"), tr("Take the mean")}));
    m_rows->addRow(tr("Memory"), m_memory = makeField("memory", tr("such as 512M")));
    m_rows->addRow(m_allowLoss = makeSwitch("allow_loss", tr("Allow dropping weights or moments")));
    m_rows->addRow(m_sync = makeSwitch("sync", tr("Sync to disk before publishing")));
    m_sync->setChecked(true);
    m_rows->addRow(tr("Write on"), m_place.choice);
    m_rows->addRow(tr("Host file"), m_place.hostfile);
    m_rows->addRow(tr("Nodes"), m_place.nodes);
    m_rows->addRow(tr("Processes"), m_ranks);
    m_rows->addRow(tr("Partition"), m_place.partition);
    m_rows->addRow(tr("Time limit"), m_place.time);
    m_rows->addRow(tr("Account"), m_place.account);
    m_place.time->setPlaceholderText(tr("such as 0:30:00"));
    m_ranks->setSpecialValueText(tr("One on each"));
    {
        const QSignalBlocker quiet(m_ranks);
        m_ranks->setMinimum(0);
        m_ranks->setValue(0);
    }
    setLayout(column({row({{m_reshape, 1}, {m_merge, 1}}, 6), m_rows, Stretch{}}, 14));
}

QSpinBox* ConversionForm::makeDegree(const char* name) {
    auto* degree = named(name, new QSpinBox);
    degree->setRange(1, 1 << 20);
    connect(degree, &QSpinBox::valueChanged, this, [this] { changed(); });
    return degree;
}

QComboBox* ConversionForm::makeList(const char* name, const QStringList& items) {
    return makeChoice(name, items, [this](int) { changed(); });
}

QCheckBox* ConversionForm::makeSwitch(const char* name, const QString& text) {
    auto* box = named(name, new QCheckBox(text));
    connect(box, &QCheckBox::clicked, this, [this] { changed(); });
    return box;
}

QLineEdit* ConversionForm::makeField(const char* name, const QString& placeholder) {
    auto* field = named(name, new QLineEdit);
    field->setPlaceholderText(placeholder);
    connect(field, &QLineEdit::textEdited, this, [this] { changed(); });
    return field;
}

PathField* ConversionForm::makePath(const char* name, const QString& title, PathChoice choice, const QString& toolTip) {
    auto* field = new PathField(m_workspace, name, title, choice);
    field->setToolTip(toolTip);
    connect(field->edit(), &QLineEdit::textEdited, this, [this] { changed(); });
    m_rows->addRow(title, field);
    return field;
}

void ConversionForm::reset(const InspectReply& source) {
    m_source = source.topology;
    m_sourceFormat = source.format;
    // The output goes beside the save folder. Inside it, a loader would take the result for another step.
    m_stem = verbatim(source.path)
                 .replace("/global_step", "-step")
                 .replace(QRegularExpression("/(iter_\\d+|release)$"), "-\\1");
    for (const QString& ending : endings)
        m_stem.chop(m_stem.endsWith(ending) ? ending.size() : 0);
    m_destinationChosen = false;
    (source.format == "safetensors" || source.format == "torch" || source.format == "huggingface" ||
             source.format == "llama"
         ? m_merge
         : m_reshape)
        ->setChecked(true);
    for (QComboBox* list : {m_format, m_stage, m_precision, m_transformerImpl, m_replicas})
        list->setCurrentIndex(0);
    for (QCheckBox* box : {m_plain, m_keepNames, m_force, m_allowLoss})
        box->setChecked(false);
    for (QLineEdit* field : {m_partition, m_micsShardSize, m_hyperparameters, m_like->edit(), m_names->edit(),
                             m_model->edit(), m_base->edit()})
        field->clear();
    // A first proposal that differs from the source shows what the view is for.
    Topology proposal = m_source;
    proposal.dp = m_source.dp > 8 && m_source.dp % (2 * m_source.ep) == 0 ? m_source.dp / 2 : m_source.dp + m_source.ep;
    for (std::size_t axis = 0; axis < parallelAxes.size(); ++axis) {
        const QSignalBlocker quiet(m_degrees[axis]);
        m_degrees[axis]->setValue(proposal.*parallelAxes[axis].degree);
        m_degrees[axis]->setToolTip(tr("The source has %1").arg(m_source.*parallelAxes[axis].degree));
    }
    // The host that serves the window decides, and it may have changed with the checkpoint.
    m_loadingFormats = m_workspace.backend().send(
        FormatsRequest{}, [this](FormatsReply reply) { showFormats(std::move(reply.formats)); });
    changed();
}

void ConversionForm::showFormats(std::vector<WritableFormat> formats) {
    m_formats = std::move(formats);
    const QSignalBlocker quiet(m_format);
    while (m_format->count() > 1)
        m_format->removeItem(1);
    for (const WritableFormat& format : m_formats)
        m_format->addItem(qt(format.title), verbatim(format.name));
    showRows();
}

std::string ConversionForm::chosenFormat() const {
    return followsExample() ? std::string() : m_format->currentData().toString().toStdString();
}

bool ConversionForm::writesMegatron() const {
    return !followsExample() && (chosenFormat().empty() ? m_sourceFormat : chosenFormat()).starts_with("megatron");
}

bool ConversionForm::leavesMegatron() const {
    return !followsExample() && m_sourceFormat.starts_with("megatron") && !writesMegatron();
}

bool ConversionForm::followsExample() const {
    return !m_like->edit()->text().trimmed().isEmpty();
}

bool ConversionForm::takes(const QWidget* field) const {
    if (followsExample())
        return false;
    const std::string chosen = chosenFormat();
    const auto format = std::ranges::find(m_formats, chosen.empty() ? m_sourceFormat : chosen, &WritableFormat::name);
    return format == m_formats.end() || std::ranges::count(format->options, field->objectName().toStdString()) > 0;
}

void ConversionForm::chooseReplicas(ReplicaChoice choice) {
    m_replicas->setCurrentIndex(static_cast<int>(choice));
    showMore();
}

void ConversionForm::allowLoss() {
    m_allowLoss->setChecked(true);
    showMore();
}

void ConversionForm::showMore() {
    m_more->setChecked(true);
    changed();
}

void ConversionForm::changed() {
    showRows();
    if (!m_destinationChosen)
        m_destination->edit()->setText(suggestedDestination());
    m_onChanged();
}

void ConversionForm::showRows() {
    const bool merging = m_merge->isChecked();
    const bool more = m_more->isChecked();
    const auto show = [this](bool visible, std::initializer_list<QWidget*> fields) {
        for (QWidget* field : fields)
            m_rows->setRowVisible(field, visible);
    };
    show(!merging, {m_like});
    show(!merging && !followsExample(), {m_format, m_precision});
    for (QWidget* field : m_degrees)
        show(!merging && takes(field), {field});
    // Megatron's slices are joined for another trainer, so that run's degrees start at 1.
    if (std::exchange(m_leftMegatron, leavesMegatron()) != leavesMegatron()) {
        for (std::size_t axis = 1; axis < parallelAxes.size(); ++axis) {
            const QSignalBlocker quiet(m_degrees[axis]);
            m_degrees[axis]->setValue(m_leftMegatron ? 1 : m_source.*parallelAxes[axis].degree);
        }
    }
    show(!merging && takes(m_stage), {m_stage});
    show(merging, {m_container, m_dtype, m_optimizer, m_trainableOnly, m_dropTied});
    show(merging && endings[m_container->currentIndex()].isEmpty(), {m_maxShardSize});
    for (QWidget* field :
         std::initializer_list<QWidget*>{m_partition, m_subGroupSize, m_maxGroupSize, m_micsShardSize, m_plain})
        show(more && !merging && takes(field), {field});
    show(more && !merging && writesMegatron(), {m_transformerImpl});
    show(more && !merging && leavesMegatron(), {m_keepNames});
    show(more && !merging, {m_hyperparameters});
    show(more, {m_model, m_base, m_names, m_replicas, m_memory, m_allowLoss, m_sync, m_place.choice});
    show(more && m_place.onHosts(), {m_place.hostfile});
    show(more && m_place.onSlurm(), {m_place.nodes, m_place.partition, m_place.time, m_place.account});
    show(more && (m_place.onHosts() || m_place.onSlurm()), {m_ranks});
    m_more->setText(more ? tr("Fewer options") : tr("More options"));
}

QString ConversionForm::suggestedDestination() const {
    if (m_merge->isChecked())
        return m_stem + '-' + (m_dtype->currentIndex() > 0 ? m_dtype->currentText() : "merged") +
               endings[m_container->currentIndex()];
    if (followsExample())
        return m_stem + "-reshaped";
    QString name = m_stem;
    if (m_format->currentIndex() > 0)
        name += '-' + verbatim(chosenFormat());
    if (m_stage->currentIndex() > 0 && takes(m_stage))
        name += "-zero" + m_stage->currentText();
    if (m_precision->currentIndex() > 0)
        name += '-' + m_precision->currentText();
    for (std::size_t axis = 0; axis < parallelAxes.size(); ++axis)
        if (const QSpinBox* degree = m_degrees[axis];
            takes(degree) && (axis == 0 || degree->value() != m_source.*parallelAxes[axis].degree))
            name += '-' + degree->objectName() + QString::number(degree->value());
    return name;
}

Conversion ConversionForm::conversion(CheckpointRef source) const {
    if (const std::string names = m_names->path(); !names.empty())
        source.names = names;
    for (const auto& [field, path] : {std::pair(m_model, &source.model), {m_base, &source.base}})
        if (!field->path().empty())
            *path = field->path();
    const std::string destination = m_destination->path();
    if (destination.empty())
        refuse("Name a destination.");
    if (const QString missing = m_place.missing(); !missing.isEmpty())
        refuse("{}", missing.toStdString());
    WriteOptions write{.force = m_force->isChecked(),
                       .sync = m_sync->isChecked(),
                       .allowLoss = m_allowLoss->isChecked(),
                       .replicas = static_cast<ReplicaChoice>(m_replicas->currentIndex()),
                       .memory = bytesIn(*m_memory),
                       .ranks = (m_place.onHosts() || m_place.onSlurm()) && m_ranks->value() > 0
                                    ? std::optional(m_ranks->value())
                                    : std::nullopt,
                       .hostfile = m_place.chosenHostfile(),
                       .slurm = m_place.chosenSlurm()};
    if (m_merge->isChecked()) {
        // The name decides what is written, so it must agree with the choice above it.
        const QString& wanted = endings[m_container->currentIndex()];
        const auto found = std::ranges::find_if(endings, [&](const QString& ending) {
            return verbatim(destination).endsWith(ending, Qt::CaseInsensitive);
        });
        if (*found != wanted)
            refuse("The destination's name must {} in {}.", wanted.isEmpty() ? "not end" : "end",
                   (wanted.isEmpty() ? *found : wanted).toStdString());
        return {.merge = MergeRequest{source, destination, m_optimizer->isChecked(),
                                      dtypes[m_dtype->currentIndex()].toStdString(),
                                      wanted.isEmpty() ? bytesIn(*m_maxShardSize) : std::nullopt,
                                      m_trainableOnly->isChecked(), m_dropTied->isChecked(), write}};
    }
    for (const std::string& setting : wordsIn(*m_hyperparameters))
        source.edits.push_back(editOfOption(EditKind::Set, setting));
    ReshapeRequest reshape{
        .source = source,
        .destination = destination,
        .format = chosenFormat(),
        .write = write,
        .like = m_like->path(),
        .precision = followsExample() ? "" : dtypes[m_precision->currentIndex()].toStdString(),
        .plain = takes(m_plain) && m_plain->isChecked(),
        .transformerImpl = writesMegatron() ? transformerImpls[m_transformerImpl->currentIndex()].toStdString() : "",
        .keepNames = leavesMegatron() && m_keepNames->isChecked()};
    forEachDegree(reshape,
                  [&, field = m_degrees.begin()](const ParallelAxis& axis, std::optional<int>& degree) mutable {
                      if (const QSpinBox* given = *field++;
                          takes(given) && (leavesMegatron() || given->value() != m_source.*axis.degree))
                          degree = given->value();
                  });
    if (takes(m_stage) && m_stage->currentIndex() > 0)
        reshape.zeroStage = m_stage->currentIndex() - 1;
    if (takes(m_subGroupSize))
        reshape.subGroupSize = elementsIn(*m_subGroupSize);
    if (takes(m_maxGroupSize))
        reshape.maxGroupSize = elementsIn(*m_maxGroupSize);
    if (const std::string size = m_micsShardSize->text().trimmed().toStdString();
        takes(m_micsShardSize) && !size.empty()) {
        const std::optional<Index> ranks = parseIndex(size);
        if (!ranks || *ranks > maxRanks)
            refuse("MiCS's shard size is a number of ranks, not '{}'", size);
        reshape.micsShardSize = static_cast<int>(*ranks);
    }
    if (takes(m_partition))
        reshape.partition = m_partition->text().trimmed().toStdString();
    return {.reshape = reshape};
}

} // namespace shardscope
