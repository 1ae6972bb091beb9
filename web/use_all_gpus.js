/** The command that converts the open workflow to run on all GPUs. */

import { app } from "../../scripts/app.js";
import { convert } from "./conversion.js";
import { insertAfter } from "./editing.js";
import { FAMILIES, SLOW_VAE } from "./families.js";
import { FlatGraph, isSourceOf, outputOf } from "./flat_graph.js";
import { boundsOf, place } from "./layout.js";
import { INCOMPATIBLE, LOADERS, OUR_NODES, PARALLELIZE, PARALLELIZE_VAE, TILED_NODES } from "./node_types.js";
import { fileOf, readHeaders, Recognizer } from "./recognition.js";
import { describe, Report } from "./report.js";
import { STATUS_HEIGHT } from "./status.js";

const FAMILY_NAMES = new Intl.ListFormat("en-GB", { type: "disjunction" }).format(
  FAMILIES.map(({ name }) => name),
);
const OUR_COLORS = { color: "#232", bgcolor: "#353" };

/** Stands in for a reason where a loader needs no change, and no remark. */
const DONE = Symbol("done");
/** The reasons to leave a helper, such as a depth or a segmentation model, and its VAE. */
const [OTHER_MODEL, OTHER_VAE] = [`it is not a ${FAMILY_NAMES} model`, `it serves no ${FAMILY_NAMES} model`];

/** Put one of our nodes after each loader of a model or a VAE that it can serve. */
export function useAllGPUs() {
  return convert("Use All GPUs", plan, () => readHeaders(new FlatGraph(app.rootGraph)));
}

/** @returns {Plan} */
function plan(headers) {
  const flat = new FlatGraph(app.rootGraph);
  const recognizer = new Recognizer(flat, headers);
  const report = new Report();
  const edits = [];
  for (const { type, whyNot, ours } of CONVERSIONS) {
    const isLoader = (node) => isSourceOf(node, type) && !OUR_NODES.includes(node.type);
    for (const [node, instances] of flat.byNode(isLoader)) {
      const files = instances.map((loader) => fileOf(flat, loader));
      const reasons = instances.map((loader) => whyNot(loader, flat, recognizer, report));
      const reason = reasons.find((each) => each && each !== DONE);
      if (reason) {
        const why = reasons.includes(undefined) ? `in one use of its subgraph, ${reason}` : reason;
        report.left(node, files, why, [OTHER_MODEL, OTHER_VAE].includes(why));
      } else if (reasons.includes(undefined)) {
        report.changed(node, files, `followed by ${LiteGraph.registered_node_types[ours].title}`);
        edits.push(() => follow(node, type, ours));
      }
    }
  }

  const hasOurs = flat.instances.some(({ node }) => OUR_NODES.includes(node.type));
  const why = hasOurs
    ? "it has wan-sp's nodes already"
    : `it loads no ${FAMILY_NAMES} model that wan-sp can run`;
  report.otherwise = `Nothing to convert in this workflow: ${why}.`;
  return { edits, report };
}

/** For each kind of loader: the reason to leave one, or undefined, and the node to put after it. */
const CONVERSIONS = [
  { type: "MODEL", whyNot: whyNotModel, ours: PARALLELIZE },
  { type: "VAE", whyNot: whyNotVAE, ours: PARALLELIZE_VAE },
];

function whyNotModel(loader, flat, recognizer) {
  const isOurs = ({ node }) => node.type === PARALLELIZE;
  const users = flat.downstream([loader], ["MODEL"], isOurs);
  const isSampler = ({ node }) => outputOf(node, "LATENT") >= 0 || outputOf(node, "GUIDER") >= 0;
  if (users.some(isOurs) && !users.some(isSampler)) return whyNotAgain(loader, users.filter(isOurs));
  if (!recognizer.model(loader)) return OTHER_MODEL;
  if (!LOADERS.has(loader.node.type))
    return "wan-sp does not know this loader; try Use All GPUs after it by hand";
  const user = flat.downstream([loader], ["MODEL"]).find(({ node }) => INCOMPATIBLE.includes(node.type));
  return user && `it feeds ${describe(user.node)}, which does not work with wan-sp`;
}

function whyNotVAE(loader, flat, recognizer, report) {
  const users = flat.downstream([loader], ["VAE"]);
  const ours = users.filter(({ node }) => node.type === PARALLELIZE_VAE);
  if (ours.length) return whyNotAgain(loader, ours);
  const isLoneLoader = loader.node.outputs.length === 1;
  if (!users.length && !isLoneLoader) return DONE; // A checkpoint that is loaded for its other parts.

  const models = recognizer.modelsServedBy(loader);
  const isSlow = SLOW_VAE.test(fileOf(flat, loader) ?? "");
  if (models.length && !models.some(Boolean) && !isSlow) return isLoneLoader ? OTHER_VAE : DONE;
  if (recognizer.vae(loader) || users.some(({ node }) => TILED_NODES.includes(node.type))) return undefined;
  if (users.some(({ node }) => node.type === "VAEDecode"))
    report.note("A VAE stays on one GPU: only VAE Decode (Tiled) can divide its work.");
  return DONE;
}

/** Return the reason to leave a loader that feeds these nodes of ours already. */
function whyNotAgain(loader, ours) {
  const isOff = ({ node }) => node.mode !== LiteGraph.ALWAYS;
  return !isOff(loader) && ours.every(isOff) ? "its Use All GPUs node is bypassed or muted" : DONE;
}

/** Put our node after a loader's output, with the loader's width, and with room for its status. */
function follow(loader, type, ours) {
  const node = Object.assign(insertAfter(loader, outputOf(loader, type), ours), OUR_COLORS);
  const [bounds, [width, height]] = [boundsOf(loader), node.computeSize()];
  node.setSize([Math.max(width, bounds.right - bounds.left), height]);
  place(node, bounds, STATUS_HEIGHT);
}
