#include "views/conversion/rule_editor.h"

#include "views/common/paths.h"
#include "views/conversion/job_card.h"

#include <QComboBox>
#include <QGridLayout>

namespace shardscope {
namespace {

struct Choice {
    const char* text;
    /// This holds the keys of the rule, as JSON text.
    const char* json;
};

constexpr std::array<Choice, 9> choices{{
    {"Choose…", R"({"split": "?"})"},
    {"Cut along axis 0", R"({"split": 0})"},
    {"Cut along axis 1", R"({"split": 1})"},
    {"Axis 0, a padded vocabulary", R"({"split": 0, "vocabulary": true})"},
    {"Axis 0, two fused halves", R"({"split": 0, "parts": [1, 1]})"},
    {"Axis 0, three fused thirds", R"({"split": 0, "parts": [1, 1, 1]})"},
    {"The same on every rank", R"({"split": "replicated"})"},
    {"Copies, to be averaged", R"({"split": "average"})"},
    {"Copies, to be summed", R"({"split": "sum"})"},
}};
/// More than this is work for an editor, not a form.
constexpr int maxQuestions = 60;

QString readable(const std::string& pattern) {
    return qt(pattern).replace("\\d+", "#").remove('\\');
}

} // namespace

RuleEditor::RuleEditor(Workspace& workspace, std::function<void(Attachment)> onRules)
    : m_workspace(workspace), m_onRules(std::move(onRules)), m_questions(new QGridLayout) {
    setObjectName("rules");
    m_questions->setColumnStretch(0, 1);
    m_questions->setVerticalSpacing(4);
    QPushButton* load = makeButton(
        tr("Use a Rule File…"),
        [this] {
            if (const QString path = choosePath(m_workspace, this, tr("Split Rules"), PathChoice::File, {});
                !path.isEmpty()) {
                hide();
                m_onRules(path.toStdString());
            }
        },
        "link");
    QPushButton* copy = makeCopyButton(tr("Copy as a Rule File"), [this] { return verbatim(toText(m_file, true)); });
    setLayout(column({row({{makeLabel(tr("How does tensor parallelism cut these?"), "heading"), 1},
                           load,
                           named("copy_rules", copy)}),
                      m_questions},
                     6, 4));
    hide();
}

void RuleEditor::edit(const CheckpointRef& checkpoint) {
    if (std::exchange(m_path, checkpoint.path) == checkpoint.path && !isHidden())
        return;
    m_loading = m_workspace.backend().send(RuleTemplateRequest{checkpoint}, [this](const RuleTemplateReply& reply) {
        try {
            ask(reply.rules);
        } catch (const Error& error) {
            emit m_workspace.failed(errorText(error));
        }
    });
}

void RuleEditor::ask(const std::string& ruleFile) {
    m_file = parseJson(ruleFile, "the rule template");
    m_rules = m_file["rules"].array();
    clearLayout(m_questions);
    QStringList texts;
    for (const Choice& choice : choices)
        texts << choice.text;
    int line = 0;
    for (std::size_t rule = 0; rule < m_rules.size() && line < maxQuestions; ++rule) {
        if (m_rules[rule]["split"] != Json("?"))
            continue;
        auto* name = new ElidedLabel;
        name->setText(readable(m_rules[rule]["pattern"].string()));
        const Json& shape = m_rules[rule]["shape"];
        QComboBox* list =
            makeChoice("rule", texts, [this, rule](int chosen) { answer(rule, parseJson(choices[chosen].json, {})); });
        list->setAccessibleName(name->text());
        m_questions->addWidget(name, line, 0);
        m_questions->addWidget(makeLabel(shape.isNull() ? QString() : jsonText(shape), "muted"), line, 1);
        m_questions->addWidget(list, line++, 2);
    }
    setVisible(line > 0);
}

void RuleEditor::answer(std::size_t rule, const Json& choice) {
    const Json pattern = m_rules[rule]["pattern"];
    m_rules[rule] = Json::Object{{"pattern", pattern}};
    for (const auto& [key, value] : choice.object())
        m_rules[rule].set(key, value);
    m_file.set("rules", m_rules);
    m_onRules(toText(m_file));
}

} // namespace shardscope
