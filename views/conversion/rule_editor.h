#pragma once

#include "views/common/workspace.h"

#include <QWidget>

class QGridLayout;

namespace shardscope {

/// Asks how each kind of tensor without a split rule is cut, and makes a rule file of the answers.
class RuleEditor : public QWidget {
public:
    RuleEditor(Workspace& workspace, std::function<void(Attachment)> onRules);
    /// Shows the questions for this checkpoint, unless it already does.
    void edit(const CheckpointRef& checkpoint);

private:
    void ask(const std::string& ruleFile);
    void answer(std::size_t rule, const Json& choice);

    Workspace& m_workspace;
    std::function<void(Attachment)> m_onRules;
    QGridLayout* m_questions;
    std::string m_path;
    Json m_file;
    Json::Array m_rules;
    Pending m_loading;
};

} // namespace shardscope
