/** Keep what wan-sp has said about the last run of each open workflow. */

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

/** The event in which `nodes/host/status.py` sends a node's status. */
const STATUS_EVENT = "wan-sp.status";

/**
 * @typedef {object} Status
 * @property {string | null} file The file of the node's model or VAE.
 * @property {string[]} lines
 * @property {string[]} notices Those of the lines that hold as long as the node's output does.
 */

/**
 * @typedef {object} Run
 * @property {ComfyWorkflow} [tab] The tab that queued it, unless the page was loaded after that.
 * @property {string} [workflowId] The id that its workflow is saved with. Copies of a workflow share it.
 * @property {Map<string, Status>} nodes By their execution ids.
 * @property {Map<string, Status>} [earlierNodes] Those of its tab's run before.
 * @property {boolean} [hasStarted]
 * @property {"finished" | "cancelled" | "failed"} [outcome]
 * @property {string} [error] Why it failed, if the error is wan-sp's own.
 */

/** @type {Map<string, Run>} By their prompts' ids. Those that have started are in the order of their starts. */
const runs = new Map();

/** Return the last run of the workflow that is in view, or undefined. */
export function currentRun() {
  const isInView = ({ tab, workflowId }) =>
    tab ? tab === app.extensionManager.workflow.activeWorkflow : workflowId === app.rootGraph.id;
  return [...runs.values()].findLast((run) => run.hasStarted && isInView(run));
}

/** Start to follow the runs. `onChange` is called after each piece of news. */
export function watchRuns(onChange) {
  let queueingTab;
  const on = (event, update) =>
    api.addEventListener(event, ({ detail }) => {
      update(started(detail.prompt_id, queueingTab), detail);
      onChange();
    });
  on("execution_start", () => {});
  on(STATUS_EVENT, (run, { workflow_id: workflowId, node, ...status }) => {
    run.workflowId = workflowId;
    run.nodes.set(node, status);
  });
  // A node that passes its model on to one GPU says so only when it runs.
  on("execution_cached", (run, { nodes }) => {
    for (const [id, status] of run.earlierNodes ?? []) {
      if (nodes.includes(id) && status.notices.length) run.nodes.set(id, { ...status, lines: status.notices });
    }
  });
  on("execution_success", (run) => (run.outcome = "finished"));
  on("execution_interrupted", (run) => (run.outcome = "cancelled"));
  on("execution_error", (run, { exception_type: type, exception_message: message }) => {
    run.outcome = "failed";
    run.error = type?.startsWith("wan_sp.") ? message.trim() : undefined;
  });

  const { queuePrompt } = api;
  api.queuePrompt = async function (...args) {
    const tab = (queueingTab = app.extensionManager.workflow.activeWorkflow);
    const reply = await queuePrompt.apply(this, args).finally(() => (queueingTab = undefined));
    runOf(reply.prompt_id).tab = tab;
    onChange();
    return reply;
  };
}

function runOf(promptId) {
  if (!runs.has(promptId)) runs.set(promptId, { nodes: new Map() });
  return runs.get(promptId);
}

/** Return the run of a prompt that has started. It replaces the earlier ones of its tab. */
function started(promptId, queueingTab) {
  const run = runOf(promptId);
  if (run.hasStarted) return run;
  run.tab ??= queueingTab; // Its start may overtake the answer to its request.
  for (const [id, { hasStarted, tab, nodes }] of runs) {
    if (hasStarted && tab && tab === run.tab) {
      run.earlierNodes = nodes;
      runs.delete(id);
    }
  }
  runs.delete(promptId); // So that it comes last.
  runs.set(promptId, Object.assign(run, { hasStarted: true }));
  return run;
}
