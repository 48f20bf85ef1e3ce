// .opencode/plugins/octomind.js: add the brief to each new task.
import { spawnSync } from "node:child_process"

export const Octomind = async ({ directory, worktree }) => {
  const hook = (event) => {
    const options = { input: JSON.stringify({ ...event, cwd: directory }), encoding: "utf8" }
    return spawnSync("python3", [`${worktree}/octomind.py`, "hook", "--host", "opencode"], options).stdout
  }
  return {
    "chat.message": async ({ sessionID }, { message, parts }) => {
      const typed = parts.find((part) => part.type === "text" && !part.synthetic)
      const text = typed && hook({ prompt: typed.text, session_id: sessionID })
      if (text) parts.push({ id: `${typed.id}o`, sessionID, messageID: message.id, type: "text", text, synthetic: true })
    },
    "experimental.session.compacting": async ({ sessionID }) => {
      hook({ hook_event_name: "PreCompact", session_id: sessionID })
    },
  }
}
