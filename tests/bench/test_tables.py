from bench.tables import Table


def write_table(docs, caption, rows, is_partial=False):
    table = Table("suite", caption, ["Work", "Ratio", "Memory"])
    for row in rows:
        table.add(row)
    table.write("page.md", is_partial, docs)
    return (docs / "page.md").read_text()


def test_a_table_replaces_only_itself_and_drops_empty_columns(tmp_path):
    (tmp_path / "page.md").write_text("Before\n<!-- suite -->\nold\n<!-- end -->\nAfter\n")
    expected = (
        "Before\n<!-- suite -->\nNew\n\n| Work | Ratio |\n| --- | --- |\n| a | 2 |\n\n<!-- end -->\nAfter\n"
    )
    assert write_table(tmp_path, "New", [["a", "2", ""]]) == expected


def test_a_partial_run_keeps_the_other_rows_and_both_commands(tmp_path):
    (tmp_path / "page.md").write_text("Title\n")
    write_table(tmp_path, "All", [["a|b", "2", ""], ["c", "3", ""]])
    text = write_table(tmp_path, "Some", [["a|b", "4", "5"]], is_partial=True)
    assert text.startswith("Title\n\n<!-- suite -->\nAll\n\nSome\n\n")
    assert "| a\\|b | 4 | 5 |\n| c | 3 |  |\n" in text
