#include "engine/containers/byte_source.h"
#include "engine/containers/pickle.h"
#include "engine/containers/pickle_opcodes.h"

#include <unordered_map>

namespace shardscope::py {
namespace {

class Writer {
public:
    using KeyOf = std::function<std::string(const std::shared_ptr<Storage>&)>;
    Writer(const KeyOf& keyOf, const std::vector<StreamedDict>& streamed) : m_keyOf(keyOf), m_streamed(streamed) {}

    std::string run(const Value& root) {
        emit<std::uint8_t>(Op::Proto, 2);
        write(root);
        emit(Op::Stop);
        return std::move(m_bytes);
    }

private:
    void emit(Op op) { m_bytes += static_cast<char>(op); }

    template <class T>
    void emit(Op op, std::type_identity_t<T> argument) {
        emit(op);
        appendLittle<T>(m_bytes, argument);
    }

    void emitIndex(Op small, Op large, std::uint32_t index) {
        index < 256 ? emit<std::uint8_t>(small, static_cast<std::uint8_t>(index)) : emit<std::uint32_t>(large, index);
    }

    std::uint32_t remember() {
        emitIndex(Op::BinPut, Op::LongBinPut, m_remembered);
        return m_remembered++;
    }

    void writeInteger(Index value) {
        if (std::in_range<std::uint8_t>(value))
            return emit<std::uint8_t>(Op::BinInt1, static_cast<std::uint8_t>(value));
        if (std::in_range<std::int32_t>(value))
            return emit<std::int32_t>(Op::BinInt, static_cast<std::int32_t>(value));
        emit<std::uint8_t>(Op::Long1, sizeof value);
        appendLittle<Index>(m_bytes, value);
    }

    void writeText(Op op, std::string_view text) {
        if (!std::in_range<std::int32_t>(text.size()))
            refuse("a string of {} bytes does not fit in a pickle", text.size());
        emit<std::uint32_t>(op, static_cast<std::uint32_t>(text.size()));
        m_bytes += text;
    }

    void writeGlobal(const std::string& text) {
        if (const auto known = m_globals.find(text); known != m_globals.end())
            return emitIndex(Op::BinGet, Op::LongBinGet, known->second);
        // Protocol 2 cannot name a nested class.
        if (const std::size_t dot = text.rfind('.'); dot != text.npos && dot > text.find('\n')) {
            writeGlobal("__builtin__\ngetattr");
            writeGlobal(text.substr(0, dot));
            writeText(Op::BinUnicode, text.substr(dot + 1));
            emit(Op::Tuple2);
            emit(Op::Reduce);
        } else {
            emit(Op::Global);
            m_bytes += text + '\n';
        }
        m_globals.emplace(text, remember());
    }

    /// Protocol 2 has no bytes: Python spells them as text to encode, one code point for each.
    void writeBytes(std::string_view bytes) {
        std::string text;
        for (const unsigned char byte : bytes) {
            if (byte >= 0x80)
                text += static_cast<char>(0xC0 | byte >> 6);
            text += static_cast<char>(byte >= 0x80 ? byte & 0xBF : byte);
        }
        writeGlobal("_codecs\nencode");
        writeText(Op::BinUnicode, text);
        writeText(Op::BinUnicode, "latin1");
        emit(Op::Tuple2);
        emit(Op::Reduce);
    }

    void writeStorage(const Node& node) {
        const std::shared_ptr<Storage>& storage = node.call->tensor->storage;
        if (!m_keyOf)
            refuse("this file cannot hold a tensor");
        const auto [key, isNew] = m_keys.try_emplace(storage.get());
        if (isNew)
            key->second = m_keyOf(storage);
        // A storage that was read keeps its class, which may be one that we have no dtype for.
        const bool untyped = storageClassOf(storage->dtype).empty();
        const std::string type = !node.text.empty() ? node.text
                                 : untyped          ? "torch.storage\nUntypedStorage"
                                                    : fmt::format("torch\n{}", storageClassOf(storage->dtype));
        emit(Op::Mark);
        writeText(Op::BinUnicode, "storage");
        writeGlobal(type);
        writeText(Op::BinUnicode, key->second);
        writeText(Op::BinUnicode, "cpu");
        writeInteger(untyped ? storage->bytes : storage->bytes / bytesOf(storage->dtype, 1));
        emit(Op::Tuple);
        emit(Op::BinPersId);
    }

    void writeMarked(const List& values, Op closing) {
        emit(Op::Mark);
        for (const Value& value : values)
            write(value);
        emit(closing);
    }

    void writeContents(const Node& node) {
        if (!node.elements.empty())
            writeMarked(node.elements, Op::Appends);
        if (!node.items.empty()) {
            emit(Op::Mark);
            for (const auto& [key, value] : node.items) {
                write(key);
                write(value);
            }
            emit(Op::SetItems);
        }
        if (node.call && node.call->state) {
            write(*node.call->state);
            emit(Op::Build);
        }
    }

    void writeCall(const Node::Call& call) {
        write(call.callable);
        write(call.arguments);
        if (!call.keywords.isNone())
            write(call.keywords);
        emit(!call.keywords.isNone() ? Op::NewObjEx : call.isNew ? Op::NewObj : Op::Reduce);
    }

    void writeStreamed(const StreamedDict& dict) {
        m_isStreaming = true;
        dict.produce([this](const Value& key, const Value& value) {
            write(key);
            write(value);
            emit(Op::SetItem);
        });
        m_isStreaming = false;
    }

    void writeSharedText(const std::string& text) {
        if (const auto known = m_texts.find(text); known != m_texts.end())
            return emitIndex(Op::BinGet, Op::LongBinGet, known->second);
        writeText(Op::BinUnicode, text);
        m_texts.emplace(text, remember());
    }

    void writeNode(const Node& node) {
        if (m_isStreaming && node.kind == Kind::String)
            return writeSharedText(node.text);
        if (const auto known = m_nodes.find(&node); known != m_nodes.end())
            return emitIndex(Op::BinGet, Op::LongBinGet, known->second);
        if (node.kind == Kind::Tuple)
            node.elements.empty() ? emit(Op::EmptyTuple) : writeMarked(node.elements, Op::Tuple);
        else if (node.kind == Kind::String)
            writeText(Op::BinUnicode, node.text);
        else if (node.kind == Kind::Bytes)
            writeBytes(node.text);
        else if (node.call)
            writeCall(*node.call);
        else
            emit(node.kind == Kind::List ? Op::EmptyList : Op::EmptyDict);
        // A streamed node is gone in a moment, and another may get its address.
        if (!m_isStreaming)
            m_nodes.emplace(&node, remember());
        if (node.kind != Kind::Tuple)
            writeContents(node);
        for (const StreamedDict& dict : m_streamed)
            if (dict.placeholder.node() == &node)
                writeStreamed(dict);
    }

    void write(const Value& value) {
        switch (value.kind()) {
        case Kind::None:
            return emit(Op::None);
        case Kind::Bool:
            return emit(value.truth() ? Op::NewTrue : Op::NewFalse);
        case Kind::Int:
            return writeInteger(value.integer());
        case Kind::Float:
            return emit<std::uint64_t>(Op::BinFloat, __builtin_bswap64(std::bit_cast<std::uint64_t>(value.number())));
        case Kind::BigInt:
            if (value.node()->text.size() > 255)
                return writeText(Op::Long4, value.node()->text);
            emit<std::uint8_t>(Op::Long1, static_cast<std::uint8_t>(value.node()->text.size()));
            m_bytes += value.node()->text;
            return;
        case Kind::Global:
            return writeGlobal(value.node()->text);
        case Kind::Storage:
            return writeStorage(*value.node());
        case Kind::BackReference:
            if (const auto known = m_nodes.find(value.node()->call->target.lock().get()); known != m_nodes.end())
                return emitIndex(Op::BinGet, Op::LongBinGet, known->second);
            refuse("the saved state refers to itself in a way that cannot be written again");
        default:
            return writeNode(*value.node());
        }
    }

    const KeyOf& m_keyOf;
    const std::vector<StreamedDict>& m_streamed;
    bool m_isStreaming = false;
    std::unordered_map<std::string, std::uint32_t> m_texts;
    std::string m_bytes;
    std::uint32_t m_remembered = 0;
    std::unordered_map<const Node*, std::uint32_t> m_nodes;
    std::unordered_map<std::string, std::uint32_t> m_globals;
    std::unordered_map<const Storage*, std::string> m_keys;
};

} // namespace

std::string writePickle(const Value& root, const std::function<std::string(const std::shared_ptr<Storage>&)>& keyOf,
                        const std::vector<StreamedDict>& streamed) {
    return Writer(keyOf, streamed).run(root);
}

} // namespace shardscope::py
