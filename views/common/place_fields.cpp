#include "views/common/place_fields.h"

#include "engine/support/topology.h"
#include "views/common/widgets.h"

#include <QSpinBox>

namespace shardscope {

PlaceFields::PlaceFields(Workspace& workspace, const std::function<void()>& onChange)
    : choice(makeChoice("place",
                        {QObject::tr("This machine"), QObject::tr("Hosts in a file"), QObject::tr("A Slurm job")},
                        [onChange](int) { onChange(); })),
      hostfile(new PathField(workspace, "hostfile", QObject::tr("Host File"), PathChoice::File)), nodes(new QSpinBox) {
    nodes->setRange(1, maxRanks);
    partition->setObjectName("slurm_partition");
    QObject::connect(nodes, &QSpinBox::valueChanged, nodes, onChange);
    for (QLineEdit* edit : {hostfile->edit(), partition, time, account})
        QObject::connect(edit, &QLineEdit::textChanged, edit, onChange);
}

void PlaceFields::labelInside() const {
    nodes->setPrefix(QObject::tr("nodes: "));
    partition->setPlaceholderText(QObject::tr("partition"));
    time->setPlaceholderText(QObject::tr("time, as 4:00:00"));
    account->setPlaceholderText(QObject::tr("account"));
}

std::optional<SlurmOptions> PlaceFields::chosenSlurm(int gpus) const {
    const auto text = [](const QLineEdit* edit) { return edit->text().trimmed().toStdString(); };
    if (!onSlurm())
        return std::nullopt;
    return SlurmOptions{text(partition), nodes->value(), gpus, text(time), text(account)};
}

QString PlaceFields::missing() const {
    return onHosts() && chosenHostfile().empty() ? QObject::tr("Choose a host file.") : QString();
}

} // namespace shardscope
