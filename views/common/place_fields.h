#pragma once

#include "engine/messages/slurm_options.h"
#include "views/common/paths.h"

#include <functional>

class QComboBox;
class QSpinBox;

namespace shardscope {

/// The fields that say where ranks run. The form that has them lays them out, and shows those that the choice needs.
struct PlaceFields {
    PlaceFields(Workspace& workspace, const std::function<void()>& onChange);

    bool onHosts() const;
    bool onSlurm() const;
    /// Returns nothing if another place is chosen.
    std::string chosenHostfile() const;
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
