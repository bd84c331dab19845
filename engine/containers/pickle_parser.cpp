#include "engine/containers/byte_source.h"
#include "engine/containers/pickle.h"
#include "engine/containers/pickle_opcodes.h"

#include <array>
#include <charconv>
#include <deque>

namespace shardscope::py {
namespace {

/// Real files expand about tenfold; a pickle that doubles itself through its memo passes any factor within a few bytes.
constexpr Index expansionPerByte = 64;
constexpr Index expansionAllowance = 1 << 20;

template <class Visit>
void forEachChild(Node& node, Visit visit) {
    for (Value& element : node.elements)
        visit(element);
    for (auto& [key, value] : node.items) {
        visit(key);
        visit(value);
    }
    if (!node.call)
        return;
    visit(node.call->callable);
    visit(node.call->arguments);
    visit(node.call->keywords);
    if (node.call->state)
        visit(*node.call->state);
}

/// Cuts cycles, and refuses a graph that is too deep or expands too far for the recursive code that will walk it.
class GraphCheck {
public:
    GraphCheck(const std::deque<std::shared_ptr<Node>>& nodes, Index bytes)
        : m_nodes(nodes), m_limit(expansionAllowance + bytes * expansionPerByte) {}

    /// Until it is measured, a container's `weight` is its index among the nodes.
    void measure(Node& node, int level) {
        if (level > maxPickleDepth)
            refuseDepth();
        node.depth = inProgress;
        int depth = 1;
        Index weight = 1;
        forEachChild(node, [&](Value& value) {
            Node* child = value.node();
            if (child && child->depth == inProgress) {
                value = makeNode(Kind::BackReference);
                value.node()->call->target = m_nodes[child->weight];
                value.node()->depth = 1;
            } else if (child) {
                if (child->depth == 0)
                    measure(*child, level + 1);
                depth = std::max(depth, child->depth + 1);
                weight += child->weight;
            }
            if (++weight > m_limit)
                refuse("the pickle repeats its own contents past the limit of {} values for each of its bytes",
                       expansionPerByte);
        });
        if (depth > maxPickleDepth)
            refuseDepth();
        node.depth = static_cast<std::int16_t>(depth);
        node.weight = weight;
    }

private:
    static constexpr std::int16_t inProgress = -1;
    [[noreturn]] static void refuseDepth() { refuse("the pickle nests deeper than the limit of {}", maxPickleDepth); }

    const std::deque<std::shared_ptr<Node>>& m_nodes;
    Index m_limit;
};

class Parser {
public:
    Parser(std::string_view bytes, const PickleHooks& hooks) : m_bytes(bytes), m_hooks(hooks) {}
    Parser(const Parser&) = delete;
    Parser& operator=(const Parser&) = delete;

    /// Empties what the result does not hold, or everything after an error: a cycle would leak, and a deep chain would
    /// overflow the stack as it is freed.
    ~Parser() {
        for (const std::shared_ptr<Node>& node : m_containers)
            if (!m_succeeded || node->depth == 0)
                forEachChild(*node, [](Value& child) { child = Value(); });
    }

    Value parse() {
        for (auto op = read<Op>(); op != Op::Stop; op = read<Op>())
            step(op);
        Value root = pop();
        if (root.node() && root.node()->depth == 0)
            GraphCheck(m_containers, m_position).measure(*root.node(), 1);
        m_succeeded = true;
        return root;
    }

    Index position() const { return m_position; }

private:
    std::string_view take(std::uint64_t count) {
        if (count > m_bytes.size() - m_position)
            throw TruncatedPickle();
        const std::string_view bytes = m_bytes.substr(m_position, count);
        m_position += static_cast<Index>(count);
        return bytes;
    }

    template <class T>
    T read() {
        return loadLittle<T>(take(sizeof(T)), 0);
    }

    template <class Length>
    std::string_view counted() {
        return take(read<Length>());
    }

    std::string_view line() {
        const std::string_view text = take(m_bytes.substr(m_position).find('\n'));
        take(1);
        return text;
    }

    [[noreturn]] void malformed(std::string_view problem) const {
        refuse("the pickle is malformed at byte {}: {}", m_position, problem);
    }

    Value& top() {
        if (m_stack.size() <= (m_marks.empty() ? 0 : m_marks.back()))
            malformed("its stack is empty");
        return m_stack.back();
    }

    Value pop() {
        Value value = std::move(top());
        m_stack.pop_back();
        return value;
    }

    List popLast(std::size_t count) {
        if (count > m_stack.size() - (m_marks.empty() ? 0 : m_marks.back()))
            malformed("its stack is too short");
        const auto first = m_stack.end() - static_cast<Index>(count);
        List values(std::make_move_iterator(first), std::make_move_iterator(m_stack.end()));
        m_stack.erase(first, m_stack.end());
        return values;
    }

    List popToMark() {
        if (m_marks.empty())
            malformed("a mark is missing");
        List values = popLast(m_stack.size() - m_marks.back());
        m_marks.pop_back();
        return values;
    }

    Value container(Kind kind, List elements = {}) {
        auto node = std::make_shared<Node>();
        node->kind = kind;
        node->weight = std::ssize(m_containers);
        node->elements = std::move(elements);
        if (kind == Kind::Object)
            node->call = std::make_unique<Node::Call>();
        m_containers.push_back(node);
        return Value(std::move(node));
    }

    /// Equal tuples of integers, such as the shapes and strides of a model's layers, mostly share one node.
    Value tuple(List elements) {
        std::size_t hash = 0;
        for (const Value& element : elements) {
            if (element.kind() != Kind::Int)
                return container(Kind::Tuple, std::move(elements));
            hash = hash * 31 + element.integer() + 1;
        }
        Value& recent = m_recentTuples[hash % m_recentTuples.size()];
        if (recent.isNone() || !std::ranges::equal(recent.elements(), elements, {}, &Value::integer, &Value::integer))
            recent = container(Kind::Tuple, std::move(elements));
        return recent;
    }

    static Value leaf(Kind kind, std::string text) {
        Value value = makeNode(kind, std::move(text));
        value.node()->depth = 1;
        value.node()->weight = 1 + std::ssize(value.node()->text) / 16;
        return value;
    }

    void push(Value value) { m_stack.push_back(std::move(value)); }
    void pushText(Kind kind, std::string_view text) { push(leaf(kind, std::string(text))); }

    void pushLong(std::string_view bytes) {
        if (bytes.size() > sizeof(Index))
            return pushText(Kind::BigInt, bytes);
        Index value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
        std::ranges::copy(bytes, reinterpret_cast<char*>(&value));
        push(value);
    }

    /// Protocol 1 spells bools and large integers, such as torch's magic number, as text.
    void pushDecimal(std::string_view text) {
        if (text == "00" || text == "01")
            return push(text == "01");
        Index value = 0;
        const std::errc error = std::from_chars(text.data(), text.data() + text.size(), value).ec;
        if (error == std::errc())
            return push(value);
        if (error != std::errc::result_out_of_range || text.size() > 36)
            malformed("an integer is not readable");
        __extension__ __int128 wide = 0;
        for (const char digit : text)
            if (digit >= '0' && digit <= '9')
                wide = wide * 10 + (text.front() == '-' ? '0' - digit : digit - '0');
        pushText(Kind::BigInt, {reinterpret_cast<const char*>(&wide), sizeof wide});
    }

    void pushGlobal(std::string_view module, std::string_view name) {
        if (module.size() + name.size() > 4096 || module.find('\n') != module.npos || name.find('\n') != name.npos)
            malformed("a class has an impossible name");
        pushText(Kind::Global, fmt::format("{}\n{}", module, name));
    }

    void pushCall(Value callable, Value arguments, bool isNew = false, Value keywords = {}) {
        if (arguments.kind() != Kind::Tuple)
            malformed("a call's arguments are no tuple");
        push(container(Kind::Object));
        Node& object = *top().node();
        *object.call = {std::move(callable), std::move(arguments), std::move(keywords), isNew};
        if (m_hooks.called)
            m_hooks.called(object);
    }

    void pushSet(std::string_view type, List elements) {
        pushCall(leaf(Kind::Global, fmt::format("__builtin__\n{}", type)),
                 container(Kind::Tuple, {container(Kind::List, std::move(elements))}));
    }

    Node& receiver(Kind plain) {
        if (top().kind() != plain && top().kind() != Kind::Object)
            malformed("items are added to what cannot hold them");
        return *top().node();
    }

    static void append(Node& node, List values) {
        node.elements.insert(node.elements.end(), std::make_move_iterator(values.begin()),
                             std::make_move_iterator(values.end()));
    }

    void setItems(List values) {
        if (values.size() % 2 != 0)
            malformed("a key has no value");
        Node& node = receiver(Kind::Dict);
        for (std::size_t i = 0; i < values.size(); i += 2)
            node.items.emplace_back(std::move(values[i]), std::move(values[i + 1]));
    }

    void addToSet(List values) {
        const List& arguments = receiver(Kind::Object).call->arguments.elements();
        if (arguments.size() != 1 || arguments.front().kind() != Kind::List)
            malformed("items are added to what is no set");
        append(*arguments.front().node(), std::move(values));
    }

    void remember(std::size_t index) {
        // Picklers number from 0 or 1 upwards, so an index cannot outrun the bytes read.
        if (index > static_cast<std::size_t>(m_position) + 256)
            malformed("a memo index is out of range");
        if (index >= m_memo.size())
            m_memo.resize(index + 1);
        m_remembered += m_memo[index] ? 0 : 1;
        m_memo[index] = top();
    }

    void recall(std::size_t index) {
        if (index >= m_memo.size() || !m_memo[index])
            malformed("it refers to nothing");
        push(*m_memo[index]);
    }

    // clang-format off
    void step(Op op) {
        switch (op) {
        case Op::Proto: if (read<std::uint8_t>() > 5) malformed("its protocol is newer than 5"); return;
        case Op::Frame: take(8); return;
        case Op::Mark: return m_marks.push_back(m_stack.size());
        case Op::Pop: !m_marks.empty() && m_marks.back() == m_stack.size() ? m_marks.pop_back() : void(pop()); return;
        case Op::PopMark: popToMark(); return;
        case Op::Dup: return push(top());
        case Op::None: return push({});
        case Op::NewTrue: return push(true);
        case Op::NewFalse: return push(false);
        case Op::Int: case Op::Long: return pushDecimal(line());
        case Op::BinInt: return push(read<std::int32_t>());
        case Op::BinInt1: return push(read<std::uint8_t>());
        case Op::BinInt2: return push(read<std::uint16_t>());
        case Op::Long1: return pushLong(counted<std::uint8_t>());
        case Op::Long4: return pushLong(counted<std::uint32_t>());
        case Op::BinFloat: return push(std::bit_cast<double>(__builtin_bswap64(read<std::uint64_t>())));
        case Op::ShortBinString: case Op::ShortBinUnicode: return pushText(Kind::String, counted<std::uint8_t>());
        case Op::BinString: case Op::BinUnicode: return pushText(Kind::String, counted<std::uint32_t>());
        case Op::BinUnicode8: return pushText(Kind::String, counted<std::uint64_t>());
        case Op::ShortBinBytes: return pushText(Kind::Bytes, counted<std::uint8_t>());
        case Op::BinBytes: return pushText(Kind::Bytes, counted<std::uint32_t>());
        case Op::BinBytes8: return pushText(Kind::Bytes, counted<std::uint64_t>());
        case Op::EmptyTuple: return push(tuple({}));
        case Op::Tuple1: return push(tuple(popLast(1)));
        case Op::Tuple2: return push(tuple(popLast(2)));
        case Op::Tuple3: return push(tuple(popLast(3)));
        case Op::Tuple: return push(tuple(popToMark()));
        case Op::EmptyList: return push(container(Kind::List));
        case Op::List: return push(container(Kind::List, popToMark()));
        case Op::EmptyDict: return push(container(Kind::Dict));
        case Op::SetItem: return setItems(popLast(2));
        case Op::SetItems: return setItems(popToMark());
        case Op::EmptySet: return pushSet("set", {});
        case Op::FrozenSet: return pushSet("frozenset", popToMark());
        case Op::AddItems: return addToSet(popToMark());
        case Op::BinPut: return remember(read<std::uint8_t>());
        case Op::LongBinPut: return remember(read<std::uint32_t>());
        case Op::Memoize: return remember(m_remembered);
        case Op::BinGet: return recall(read<std::uint8_t>());
        case Op::LongBinGet: return recall(read<std::uint32_t>());
        default: return compoundStep(op);
        }
    }
    // clang-format on

    void compoundStep(Op op) {
        if (op == Op::Append || op == Op::Appends) {
            List values = op == Op::Append ? popLast(1) : popToMark();
            append(receiver(Kind::List), std::move(values));
        } else if (op == Op::Dict) {
            List values = popToMark();
            push(container(Kind::Dict));
            setItems(std::move(values));
        } else if (op == Op::Global) {
            const std::string_view module = line();
            pushGlobal(module, line());
        } else if (op == Op::StackGlobal) {
            const List names = popLast(2);
            pushGlobal(names[0].string(), names[1].string());
        } else if (op == Op::Reduce || op == Op::NewObj || op == Op::NewObjEx) {
            Value keywords = op == Op::NewObjEx ? pop() : Value();
            Value arguments = pop();
            pushCall(pop(), std::move(arguments), op != Op::Reduce, std::move(keywords));
        } else if (op == Op::ByteArray8) {
            pushCall(leaf(Kind::Global, "__builtin__\nbytearray"),
                     container(Kind::Tuple, {leaf(Kind::Bytes, std::string(counted<std::uint64_t>()))}));
        } else if (op == Op::Build) {
            Value state = pop();
            if (top().kind() != Kind::Object && top().kind() != Kind::Tensor)
                malformed("state is given to what is no object");
            top().node()->call->state = std::move(state);
        } else if (op == Op::BinPersId) {
            top() = m_hooks.persistent ? m_hooks.persistent(top()) : top();
        } else {
            malformed(fmt::format("opcode 0x{:02x} is not supported", static_cast<int>(op)));
        }
    }

    std::string_view m_bytes;
    const PickleHooks& m_hooks;
    Index m_position = 0;
    bool m_succeeded = false;
    std::deque<std::shared_ptr<Node>> m_containers;
    std::array<Value, 61> m_recentTuples;
    List m_stack;
    std::vector<std::size_t> m_marks;
    std::deque<std::optional<Value>> m_memo;
    std::size_t m_remembered = 0;
};

} // namespace

Value parsePickle(std::string_view& bytes, const PickleHooks& hooks) {
    Parser parser(bytes, hooks);
    Value root = parser.parse();
    bytes.remove_prefix(parser.position());
    return root;
}

} // namespace shardscope::py
