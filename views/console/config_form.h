#pragma once

#include "engine/support/finding.h"

#include <QWidget>

#include <functional>

class QFormLayout;

namespace shardscope {

class Workspace;

/// Fields for the usual keys of a config. The config's text is the truth: the form shows it, and asks for changes to
/// it.
class ConfigForm : public QWidget {
public:
    /// Edits pair keys, as in "optimizer.params.lr", with their new values. Null removes a key.
    using Edits = Json::Object;

    ConfigForm(Workspace& workspace, std::function<void(const Edits&)> onEdit);
    /// A field whose text means the same keeps it, so that "1e-" can become "1e-3".
    void setConfig(Json config);
    /// Outlines the fields that the findings are about.
    void setFindings(const std::vector<Finding>& findings);

private:
    using Condition = std::function<bool()>;
    struct Field {
        /// Some keys depend on the model's family, or on the optimizer.
        std::function<std::string()> key;
        QWidget* row;
        QWidget* input;
        std::function<void(const Json& value)> show;
        Condition applies;
    };

    void addModel();
    void addTraining();
    void addParallelism();
    void addHeading(const QString& title);
    void addNumber(const QString& label, const std::string& key, const QString& placeholder = {},
                   Condition applies = {});
    void addSize(const QString& label, std::size_t size);
    void addPath(const QString& label, const std::string& key, bool folder, Condition applies = {});
    /// `current` gives the position for the config, and `edits` the changes for a position.
    void addChoice(const QString& label, const std::string& key, const QStringList& items, std::function<int()> current,
                   std::function<Edits(int)> edits);
    void addField(const QString& label, Field field);
    void addNumberField(const QString& label, std::function<std::string()> key, const QString& placeholder,
                        Condition applies);

    const Json& value(std::string_view key) const;
    /// Returns the key's value in lower case, or nothing if it is no text.
    std::string word(std::string_view key) const;
    /// Returns 0 for GPT-2, 1 for Llama, and 2 for a pretrained folder.
    int family() const;
    int optimizer() const;
    Edits changeFamily(int family) const;
    Edits changeOptimizer(int optimizer) const;

    Workspace& m_workspace;
    std::function<void(const Edits&)> m_onEdit;
    Json m_config;
    QFormLayout* m_layout;
    std::vector<Field> m_fields;
};

} // namespace shardscope
