#pragma once

#include "engine/messages/jobs.h"
#include "views/common/place_fields.h"
#include "views/common/workspace.h"

class QCheckBox;
class QFormLayout;
class QPushButton;
class QSpinBox;

namespace shardscope {

class ConversionForm : public QWidget {
public:
    ConversionForm(Workspace& workspace, std::function<void()> onChanged);

    /// Starts afresh from this source.
    void reset(const InspectReply& source);
    /// Throws Error for a size that cannot be read.
    Conversion conversion(CheckpointRef source) const;

    void chooseReplicas(ReplicaChoice choice);
    void allowLoss();
    /// Shows the fields for the model's config, the base model and the parameters' names.
    void showMore();

private:
    QSpinBox* makeDegree(const char* name);
    QComboBox* makeList(const char* name, const QStringList& items);
    QCheckBox* makeSwitch(const char* name, const QString& text);
    QLineEdit* makeField(const char* name, const QString& placeholder);
    PathField* makePath(const char* name, const QString& title, PathChoice choice, const QString& toolTip);
    void showFormats(std::vector<WritableFormat> formats);
    /// An example of the loading run decides all that the form would otherwise ask about that run.
    bool followsExample() const;
    bool writesMegatron() const;
    bool leavesMegatron() const;
    /// Tells whether the chosen format has a use for the option of that key.
    bool takes(const QWidget* field) const;
    std::string chosenFormat() const;
    void changed();
    void showRows();
    QString suggestedDestination() const;

    std::function<void()> m_onChanged;
    Workspace& m_workspace;
    Topology m_source;
    std::string m_sourceFormat;
    std::vector<WritableFormat> m_formats;
    Pending m_loadingFormats;
    /// A suggested destination adds its ending to this path of the source.
    QString m_stem;
    bool m_destinationChosen = false;

    QFormLayout* m_rows;
    QPushButton *m_reshape, *m_merge, *m_more;
    /// There is one for each of `parallelAxes`.
    std::vector<QSpinBox*> m_degrees;
    QComboBox *m_format, *m_stage, *m_precision, *m_container, *m_dtype, *m_replicas;
    QLineEdit *m_subGroupSize, *m_maxGroupSize, *m_micsShardSize, *m_partition, *m_hyperparameters, *m_maxShardSize,
        *m_memory;
    QComboBox* m_transformerImpl;
    bool m_leftMegatron = false;
    QCheckBox *m_optimizer, *m_trainableOnly, *m_dropTied, *m_plain, *m_keepNames, *m_force, *m_allowLoss, *m_sync;
    PathField *m_destination, *m_like, *m_names, *m_model, *m_base;
    PlaceFields m_place;
    QSpinBox* m_ranks;
};

} // namespace shardscope
