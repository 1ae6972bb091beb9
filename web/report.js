/** Tell the user what a command changed and what it left, or why it failed. */

import { app } from "../../scripts/app.js";

const SHOWN_FOR_MS = 12_000;

/** Lines of plain text, shown in a toast. ComfyUI renders a toast as text, so nothing is escaped. */
export class Report {
  #changed = [];
  #left = [];
  #notes = new Set();
  /** What it says in place of the changes, if there are none. */
  otherwise = "";

  changed(node, files, how) {
    const earlier = this.#changed.find((line) => line.node === node);
    if (earlier) earlier.text += `, and ${how}`;
    else this.#changed.push({ node, subject: describe(node, files), text: how });
  }

  /**
   * Add what was left as it was. If part of the node was changed, it goes on that line.
   *
   * @param {boolean} [isUsual] Whether it is no cause for a warning, as long as something else was changed.
   */
  left(node, files, why, isUsual = false) {
    const changed = this.#changed.find((line) => line.node === node);
    if (changed) changed.text += `, but ${why}`;
    else this.#left.push({ subject: describe(node, files), text: why, isUsual });
  }

  /** Add a sentence about which the user need do nothing. */
  note(sentence) {
    this.#notes.add(sentence);
  }

  show(title) {
    const [changed, left] = [this.#changed, this.#left];
    const sections = [changed.length ? list("Changed", changed) : this.otherwise];
    if (left.length) sections.push(list("Left as it was", left));
    const isWarning = left.some(({ isUsual }) => !(isUsual && changed.length));
    app.extensionManager.toast.add({
      severity: isWarning ? "warn" : changed.length ? "success" : "info",
      summary: title,
      detail: [...sections, ...this.#notes].join("\n\n"),
      life: isWarning ? undefined : SHOWN_FOR_MS,
    });
  }
}

/** Say that a command could not convert the workflow, and whether that is as it was. */
export function showFailure(title, cause, isIntact) {
  const version = window.__COMFYUI_FRONTEND_VERSION__;
  const state = isIntact
    ? "Your workflow is as it was. Update wan-sp, or add and remove its nodes by hand."
    : "It could not restore your workflow. Do not save it: undo, or open its file again.";
  app.extensionManager.toast.add({
    severity: "error",
    summary: title,
    detail: `wan-sp cannot convert this workflow in ComfyUI's frontend ${version}: ${cause}.\n\n${state}`,
  });
}

function list(heading, entries) {
  const lines = entries.map(({ subject, text }) => `${subject}: ${text}`);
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
