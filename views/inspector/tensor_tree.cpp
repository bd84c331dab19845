#include "views/common/theme.h"
#include "views/inspector/edit_menu.h"
#include "views/inspector/inspector.h"
#include "views/inspector/parts.h"

#include <QAction>
#include <QHeaderView>
#include <QLineEdit>
#include <QTreeView>

namespace shardscope {
namespace {

/// With more nodes than this, the tree starts folded.
constexpr std::size_t maxUnfolded = 120;
/// The rest of a longer name stays in one piece, as a view walks a tree by recursion.
constexpr std::size_t maxDepth = 32;

bool containsIgnoringCase(std::string_view text, std::string_view word) {
    const auto fold = [](char letter) { return letter >= 'A' && letter <= 'Z' ? letter + ('a' - 'A') : letter; };
    return std::search(text.begin(), text.end(), word.begin(), word.end(),
                       [&](char a, char b) { return fold(a) == fold(b); }) != text.end();
}

/// The catalog's names, cut at their dots. They are sorted, so one pass builds the tree.
class TensorModel : public QAbstractItemModel {
public:
    TensorModel(const Selection& selection, QObject* parent) : QAbstractItemModel(parent), m_selection(selection) {}

    /// Keeps the tensors whose names have all the words.
    void rebuild(const QString& filter) {
        std::vector<std::string> words;
        for (const QString& word : filter.split(' ', Qt::SkipEmptyParts))
            words.push_back(word.toStdString());
        beginResetModel();
        const std::vector<std::string>& names = catalog().names;
        m_nodes.assign(1, {});
        m_nodeOfTensor.assign(names.size(), 0);
        m_matches = 0;
        std::vector<int> path{0};
        for (int tensor = 0; tensor < std::ssize(names); ++tensor)
            if (std::ranges::all_of(words,
                                    [&](const std::string& word) { return containsIgnoringCase(names[tensor], word); }))
                add(tensor, path);
        endResetModel();
    }

    Index matches() const { return m_matches; }
    std::size_t nodeCount() const { return m_nodes.size(); }
    QModelIndex indexOfTensor(int tensor) const { return indexOfNode(m_nodeOfTensor[tensor]); }
    std::optional<int> tensorAt(const QModelIndex& index) const {
        return index.isValid() && nodeAt(index).children.empty() ? std::optional(nodeAt(index).tensor) : std::nullopt;
    }
    /// Gives a tensor's name, or the start that the names below a branch share.
    std::string nameAt(const QModelIndex& index) const {
        return catalog().names[nodeAt(index).tensor].substr(0, nodeAt(index).end + 1);
    }
    std::optional<int> firstTensor() const {
        return m_nodes.size() > 1 ? std::optional(m_nodes[1].tensor) : std::nullopt;
    }

    QModelIndex index(int row, int column, const QModelIndex& parent) const override {
        return hasIndex(row, column, parent) ? createIndex(row, column, nodeAt(parent).children[row]) : QModelIndex();
    }
    QModelIndex parent(const QModelIndex& index) const override { return indexOfNode(nodeAt(index).parent); }
    int rowCount(const QModelIndex& parent) const override {
        return parent.column() > 0 ? 0 : static_cast<int>(nodeAt(parent).children.size());
    }
    int columnCount(const QModelIndex&) const override { return 2; }

    QVariant data(const QModelIndex& index, int role) const override {
        if (!index.isValid() || nodeAt(index).tensor >= std::ssize(catalog().names))
            return {};
        const Node& node = nodeAt(index);
        const std::string_view name = catalog().names[node.tensor];
        const bool leaf = node.children.empty();
        if (role == Qt::ToolTipRole)
            return toolTipText({qt(name.substr(0, node.end)), countedText(node.elements, "element") +
                                                                  (node.unreadable ? tr(", partly unreadable") : "") +
                                                                  (node.edited ? tr(", edited") : "")});
        if (index.column() == 0) {
            if (role == Qt::DecorationRole && node.unreadable)
                return iconOf(Tone::Bad);
            if (role == Qt::DecorationRole && node.edited)
                return iconOf(Tone::Note);
            return role == Qt::DisplayRole ? qt(name.substr(std::min(node.begin, name.size()), node.end - node.begin))
                                           : QVariant();
        }
        switch (role) {
        case Qt::DisplayRole:
            return leaf ? shapeText(catalog().shapes[node.tensor]) : shortCountText(node.elements);
        case Qt::ForegroundRole:
            return leaf ? theme().muted : blend(theme().muted, theme().surface, 0.25);
        case Qt::FontRole:
            return smallFont();
        case Qt::TextAlignmentRole:
            return static_cast<int>(Qt::AlignRight | Qt::AlignVCenter);
        default:
            return {};
        }
    }

private:
    struct Node {
        int parent = 0;
        int row = 0;
        /// This is the node's tensor, or the first below it. The label is this range of its name.
        int tensor = 0;
        std::size_t begin = 0;
        std::size_t end = 0;
        Index elements = 0;
        bool unreadable = false;
        bool edited = false;
        std::vector<int> children = {};
    };

    const CatalogReply& catalog() const { return m_selection.catalog(); }
    const Node& nodeAt(const QModelIndex& index) const { return m_nodes[index.isValid() ? index.internalId() : 0]; }
    QModelIndex indexOfNode(int node) const {
        return node == 0 ? QModelIndex() : createIndex(m_nodes[node].row, 0, node);
    }

    int addNode(int parent, int tensor, std::size_t begin, std::size_t end) {
        const int node = static_cast<int>(m_nodes.size());
        m_nodes.push_back({parent, static_cast<int>(m_nodes[parent].children.size()), tensor, begin, end});
        m_nodes[parent].children.push_back(node);
        return node;
    }

    /// `path` holds the branches of the tensor before.
    void add(int tensor, std::vector<int>& path) {
        const std::string_view name = catalog().names[tensor];
        const auto prefixOf = [this](int node) {
            return std::string_view(catalog().names[m_nodes[node].tensor]).substr(0, m_nodes[node].end + 1);
        };
        while (path.size() > 1 && !name.starts_with(prefixOf(path.back())))
            path.pop_back();
        std::size_t begin = path.size() > 1 ? m_nodes[path.back()].end + 1 : 0;
        // The last dot makes no branch: "fc.weight" and "fc.bias" read better than a level with two words in it.
        for (std::size_t end = 0; path.size() < maxDepth && (end = name.find('.', begin)) < name.rfind('.');
             begin = end + 1)
            path.push_back(addNode(path.back(), tensor, begin, end));
        m_nodeOfTensor[tensor] = addNode(path.back(), tensor, begin, name.size());
        ++m_matches;
        const Index elements = elementCount(catalog().shapes[tensor]);
        for (int node = m_nodeOfTensor[tensor]; node != 0; node = m_nodes[node].parent) {
            m_nodes[node].elements += elements;
            m_nodes[node].unreadable |= catalog().lost[tensor] != 0;
            m_nodes[node].edited |= std::ranges::binary_search(catalog().edited, tensor);
        }
    }

    const Selection& m_selection;
    std::vector<Node> m_nodes{1};
    std::vector<int> m_nodeOfTensor;
    Index m_matches = 0;
};

class TensorTree : public QFrame {
public:
    explicit TensorTree(Workspace& workspace) : m_selection(workspace.selection()) {
        setLook(this, "panel");
        m_filter->setPlaceholderText(tr("Filter tensors (Ctrl+F)"));
        m_filter->setClearButtonEnabled(true);
        m_view->setRootIsDecorated(true);
        m_view->setIndentation(14);
        m_view->setHeaderHidden(true);
        m_view->header()->setStretchLastSection(false);
        m_view->header()->setSectionResizeMode(0, QHeaderView::Stretch);
        m_view->header()->resizeSection(1, 96);
        setLayout(column({m_filter, m_count, {m_view, 1}}, 6, 12));

        connect(m_filter, &QLineEdit::textChanged, &m_delay, qOverload<>(&QTimer::start));
        connect(m_filter, &QLineEdit::returnPressed, this, [this] {
            rebuild();
            select(m_model->firstTensor());
            m_view->setFocus();
        });
        connect(m_view->selectionModel(), &QItemSelectionModel::selectionChanged, this,
                [this](const QItemSelection& selected) { select(m_model->tensorAt(selected.indexes().value(0))); });
        connect(m_view, &QTreeView::doubleClicked, this, [this, &workspace](const QModelIndex& index) {
            if (m_model->tensorAt(index))
                emit workspace.viewRequested("tensor");
        });
        m_view->setContextMenuPolicy(Qt::CustomContextMenu);
        connect(m_view, &QWidget::customContextMenuRequested, this, [this, &workspace](QPoint point) {
            if (const QModelIndex index = m_view->indexAt(point); index.isValid())
                makeEditMenu(workspace, m_model->nameAt(index), m_model->tensorAt(index), this)
                    ->popup(m_view->viewport()->mapToGlobal(point));
        });
        connect(&m_selection, &Selection::changed, this, [this](Selection::Changes changes) {
            if (changes & Selection::Checkpoint)
                rebuild();
            else if (changes & Selection::Tensor)
                reveal();
        });
        addAction(tr("&Filter Tensors"), QKeySequence::Find, this, [this] {
            m_filter->setFocus();
            m_filter->selectAll();
        });
    }

private:
    void select(std::optional<int> tensor) {
        if (tensor)
            m_selection.setTensor(m_selection.catalog().names[*tensor]);
    }

    void rebuild() {
        m_delay.stop();
        m_model->rebuild(m_filter->text());
        m_count->setText(
            tr("%1 of %2").arg(countText(m_model->matches()), countedText(m_selection.catalog().total, "tensor")));
        m_count->setVisible(!m_filter->text().isEmpty());
        if (m_model->nodeCount() <= maxUnfolded)
            m_view->expandAll();
        reveal();
    }

    void reveal() {
        const std::optional<int> tensor = m_selection.tensorNumber();
        const QModelIndex index = tensor ? m_model->indexOfTensor(*tensor) : QModelIndex();
        m_view->setCurrentIndex(index);
        m_view->scrollTo(index);
    }

    Selection& m_selection;
    TensorModel* m_model = new TensorModel(m_selection, this);
    QTreeView* m_view = named("tensors", makeTable(m_model));
    QLineEdit* m_filter = named("filter", new QLineEdit);
    QLabel* m_count = makeLabel({}, "caption");
    Delay m_delay{200, [this] { rebuild(); }};
};

} // namespace

QWidget* makeTensorTree(Workspace& workspace) {
    return new TensorTree(workspace);
}

} // namespace shardscope
