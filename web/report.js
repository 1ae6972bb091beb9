/** Tell the user what a command changed and what it left, and why wan-sp stopped a run. */

import { app } from "../../scripts/app.js";

const SHOWN_FOR_MS = 12_000;
const ERROR_SHOWN_FOR_MS = 30_000;

/** Lines of plain text, shown in a toast. ComfyUI renders a toast as text, so nothing is escaped. */
export class Report {
  #changed = [];
  #left = [];

  changed(subject, how) {
    this.#changed.push(`${subject}: ${how}`);
  }

  left(subject, why) {
    this.#left.push(`${subject}: ${why}`);
  }

  /** Show it under `title`, with `otherwise` in place of the changes if there were none. */
  show(title, otherwise) {
    const [changed, left] = [this.#changed, this.#left];
    const sections = [changed.length ? list("Changed", changed) : otherwise];
    if (left.length) sections.push(list("Left as it was", left));
    app.extensionManager.toast.add({
      severity: left.length ? "warn" : changed.length ? "success" : "info",
      summary: title,
      detail: sections.join("\n\n"),
      life: left.length ? undefined : SHOWN_FOR_MS, // What was left may need reading, so that toast stays.
    });
  }
}

function list(heading, lines) {
  const counted = [...new Set(lines)].map((line) => {
    const count = lines.filter((other) => other === line).length;
    return `• ${line}${count > 1 ? ` (${count} times)` : ""}`;
  });
  return [`${heading}:`, ...counted].join("\n");
}

/** Name a node for the user: by its title, and its files if it has any. */
export function describe(node, files = []) {
  const known = [...new Set(files.filter(Boolean))];
  return `${node.title || node.type}${known.length ? ` (${known.join(", ")})` : ""}`;
}

/** Show the message of an error that is wan-sp's own. ComfyUI shows only which node failed, until asked. */
export function showError({ exception_type: type, exception_message: message }) {
  if (!type?.startsWith("wan_sp.")) return;
  app.extensionManager.toast.add({
    severity: "error",
    summary: "wan-sp",
    detail: message.trim(),
    life: ERROR_SHOWN_FOR_MS,
  });
}
