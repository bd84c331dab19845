#pragma once

#include "app/gui/window/main_window.h"
#include "engine/support/file.h"

namespace shardscope::testing {

/// The driver works the real window on a real `serve` with mouse and keys. It throws Error if it waits in vain.
class Driver {
public:
    explicit Driver(const fs::path& path = {}, const QString& view = {});

    MainWindow window;
    Selection& selection() { return window.workspace().selection(); }

    /// This waits until nothing is left to load.
    void settle();
    void waitFor(const std::function<bool()>& condition, const char* what);

    /// Only a widget that is on screen is found.
    template <class Widget>
    Widget* find(const QString& name) {
        return static_cast<Widget*>(
            findShown(name, [](QWidget* widget) { return dynamic_cast<Widget*>(widget) != nullptr; }));
    }
    /// The result joins the text of all labels on screen inside the widget.
    std::string textIn(const QString& name);
    /// The result has a line for each row, with bars between the cells.
    std::string rowsOf(const QString& table);
    QImage pictureOf(const QString& name);

    /// A double click counts as one.
    int clicks() const { return m_clicks; }
    void click(const QString& name);
    void clickButton(const QString& text);
    void clickAt(QWidget* widget, QPointF point, bool twice = false);
    /// The first row with the text in a cell counts.
    void clickRow(const QString& table, const QString& text, bool twice = false);
    void choose(const QString& list, const QString& item);
    /// The text replaces that of the field. A final line break presses Enter.
    void type(const QString& name, const QString& text);
    void press(const char* keys);
    /// Notches towards the screen are positive.
    static void turnWheel(QWidget* widget, QPointF point, int notches);

private:
    QWidget* findShown(const QString& name, const std::function<bool(QWidget*)>& fits);

    int m_clicks = 0;
};

/// Keeps the window's settings and jobs in this folder, and applies the light theme.
void useHome(const fs::path& home);

} // namespace shardscope::testing
