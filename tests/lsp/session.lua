-- Run by test_neovim.py after the manual's recipe. Prints what an editing session showed, as JSON.
local seen = {}

local function wait_for(count)
  local arrived = vim.wait(60000, function()
    return #vim.diagnostic.get(0) == count
  end, 20)
  assert(arrived, "expected " .. count .. " diagnostics")
end

local function text()
  return table.concat(vim.api.nvim_buf_get_lines(0, 0, -1, true), "\n") .. "\n"
end

local function type_leak()
  vim.api.nvim_buf_set_lines(0, 0, -1, true, vim.fn.readfile("leak.txt"))
  wait_for(1)
end

vim.cmd("filetype on")
vim.cmd.edit("tests/test_a.py")
type_leak()
local diagnostic = vim.diagnostic.get(0)[1]
seen.code = diagnostic.code
seen.marked = vim.api.nvim_buf_get_text(
  0, diagnostic.lnum, diagnostic.col, diagnostic.end_lnum, diagnostic.end_col, {}
)[1]

vim.api.nvim_win_set_cursor(0, { diagnostic.lnum + 1, diagnostic.col })
vim.lsp.buf.code_action({
  apply = true,
  filter = function(action)
    return action.kind == "quickfix" and not action.title:find("noqa")
  end,
})
wait_for(0)
seen.after_quick_fix = text()
seen.on_disk_meanwhile = vim.fn.readfile("tests/test_a.py")

type_leak()
vim.cmd("silent write")
wait_for(0)

type_leak()
vim.cmd("split pyproject.toml")
vim.api.nvim_buf_set_lines(0, -1, -1, true, { 'allow = ["API_KEY"]' })
vim.cmd("silent write | close")
wait_for(0)

-- Type on while the menu is open: in a buffer that is as it was opened, and in an edited one.
local function choose_fix(typed)
  local chosen = false
  vim.ui.select = function(items, _, on_choice)
    vim.api.nvim_buf_set_lines(0, 4, 4, true, typed)
    on_choice(items[1])
    chosen = true
  end
  vim.api.nvim_win_set_cursor(0, { vim.diagnostic.get(0)[1].lnum + 1, 4 })
  vim.lsp.buf.code_action()
  assert(vim.wait(60000, function()
    return chosen
  end, 20))
end

vim.cmd("edit tests/test_stale.py")
wait_for(1)
for _, comment in ipairs({ "    # first", "    # second" }) do
  choose_fix({ comment })
  assert(vim.wait(60000, function()
    return vim.diagnostic.get(0)[1].lnum == vim.api.nvim_buf_line_count(0) - 2
  end, 20))
end
seen.after_stale_fixes = text()

vim.cmd("set hidden | edit tests/test_untouched.py")
wait_for(1)
vim.api.nvim_win_set_cursor(0, { 5, 4 })
vim.ui.select = function(items, _, on_choice)
  on_choice(items[1])
end
vim.lsp.buf.code_action()
wait_for(0)
seen.untouched_after_fix = text()

io.write(vim.json.encode(seen))
