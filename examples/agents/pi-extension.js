// .pi/extensions/octomind.js: add the brief to each new task.
import { spawnSync } from "node:child_process"

function hook(event, context) {
  const input = JSON.stringify({ ...event, cwd: context.cwd, session_id: context.sessionManager.getSessionId() })
  return spawnSync("python3", ["octomind.py", "hook", "--host", "pi"], { input, cwd: context.cwd, encoding: "utf8" }).stdout
}

export default function (pi) {
  pi.on("before_agent_start", ({ prompt }, context) => {
    const content = hook({ prompt }, context)
    if (content) return { message: { customType: "octomind", content, display: false } }
  })
  pi.on("session_compact", (_, context) => {
    hook({ hook_event_name: "PreCompact" }, context)
  })
}
