/** Run a command's edits as one step to undo, check what they did, and take them back if it is wrong. */

import { app } from "../../scripts/app.js";
import { differences, readPrompts } from "./comparison.js";
import { allGraphs } from "./flat_graph.js";
import { showFailure } from "./report.js";

/**
 * What a command would do to the open workflow.
 *
 * @typedef {object} Plan
 * @property {(() => void)[]} edits
 * @property {Report} report
 */

/**
 * Convert the open workflow, and tell the user how it went.
 *
 * @param {string} title The command's name.
 * @param {(facts: any) => Plan} plan It must find nothing to edit once its edits have been made.
 * @param {() => Promise<any>} [ask] Fetches the `facts` from the server. No edit may wait for that.
 */
export async function convert(title, plan, ask) {
  const workflows = app.extensionManager.workflow;
  const workflow = workflows.activeWorkflow;
  try {
    const facts = await ask?.();
    if (workflows.activeWorkflow !== workflow) return;
    const { edits, report } = plan(facts);
    if (edits.length) await editOrRestore(workflow.changeTracker, edits, () => plan(facts));
    report.show(title);
  } catch (error) {
    console.error(error);
    showFailure(title, error.message, !(error instanceof NotRestored));
  }
}

class NotRestored extends Error {}

async function editOrRestore(history, edits, plan) {
  const before = await readPrompts();
  history.captureCanvasState();
  // It loads a state as Undo does, but from and into lists of our own, so the user's history stays as it is.
  const restore = history.updateState.bind(history, [savedState()], []);
  const check = async () => {
    const found = differences(before, await readPrompts());
    if (found.length) throw new Error(`it would change ${abridged(found)}`);
  };

  history.beforeChange();
  try {
    for (const edit of edits) edit();
    await check();
    if (plan().edits.length) throw new Error("the page did not make all of its edits");
  } catch (error) {
    await restore()
      .then(check)
      .catch((cause) => Promise.reject(new NotRestored(error.message, { cause })));
    history.activeState = savedState(); // Loading tidies a workflow, which is no step to undo.
    throw error;
  } finally {
    // The order is saved with the workflow, so a later update of it would be a step of its own.
    for (const graph of allGraphs()) graph.updateExecutionOrder();
    history.afterChange();
    app.canvas.setDirty(true, true);
  }
}

function savedState() {
  return JSON.parse(JSON.stringify(app.rootGraph.serialize()));
}

function abridged([first, ...others]) {
  return others.length ? `${first}, and ${others.length} more` : first;
}
