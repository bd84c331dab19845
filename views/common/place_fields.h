#pragma once

#include "engine/messages/slurm_options.h"
#include "views/common/paths.h"

#include <functional>

#include <QComboBox>

class QSpinBox;

namespace shardscope {

/// The fields that say where ranks run. The form that has them lays them out, and shows those that the choice needs.
struct PlaceFields {
    PlaceFields(Workspace& workspace, const std::function<void()>& onChange);

    /// Names Slurm's fields within themselves, for a form that puts several in one row.
    void labelInside() const;
    bool onHosts() const { return choice->currentIndex() == 1; }
    bool onSlurm() const { return choice->currentIndex() == 2; }
    /// Returns nothing if another place is chosen.
    std::string chosenHostfile() const { return onHosts() ? hostfile->path() : std::string(); }
    std::optional<SlurmOptions> chosenSlurm(int gpus = 0) const;
    /// Says what must still be filled in, if anything.
    QString missing() const;

    QComboBox* choice;
    PathField* hostfile;
    QSpinBox* nodes;
    QLineEdit* partition = new QLineEdit;
    QLineEdit* time = new QLineEdit;
    QLineEdit* account = new QLineEdit;
};

} // namespace shardscope
