/** The command that converts the open workflow to run on all GPUs. */

import { app } from "../../scripts/app.js";
import { convert } from "./conversion.js";
import { insertAfter, replace } from "./editing.js";
import { FAMILIES } from "./families.js";
import { FlatGraph, isSourceOf, outputOf } from "./flat_graph.js";
import { boundsOf, place } from "./layout.js";
import { INCOMPATIBLE, LOADERS, OUR_NODES, PARALLELIZE, STOCK_VAE_LOADER, VAE_LOADER } from "./node_types.js";
import { fileOf, readHeaders, Recognizer } from "./recognition.js";
import { describe, Report } from "./report.js";
import { STATUS_HEIGHT } from "./status.js";

const WITH_SPLIT_VAE = FAMILIES.filter(({ otherVAE }) => otherVAE);
const [FAMILY_NAMES, VAE_NAMES] = [FAMILIES, WITH_SPLIT_VAE].map((families) =>
  new Intl.ListFormat("en-GB", { type: "disjunction" }).format(families.map(({ name }) => name)),
);
const OUR_COLORS = { color: "#232", bgcolor: "#353" };

/** Stands in for a reason where a loader needs no change, and no remark. */
const DONE = Symbol("done");
/** The reasons to leave a helper, such as a depth or a segmentation model, and its VAE. */
const [OTHER_MODEL, OTHER_VAE] = [`it is not a ${FAMILY_NAMES} model`, `it serves no ${VAE_NAMES} model`];

/** Put our node after each model loader that it can serve, and our VAE loader in place of each stock one. */
export function useAllGPUs() {
  return convert("Use All GPUs", plan, () => readHeaders(new FlatGraph(app.rootGraph)));
}

/** @returns {Plan} */
function plan(headers) {
  const flat = new FlatGraph(app.rootGraph);
  const recognizer = new Recognizer(flat, headers);
  const report = new Report();
  const edits = [];
  for (const { type, whyNot, edit, outcome } of CONVERSIONS) {
    const isLoader = (node) => isSourceOf(node, type) && !OUR_NODES.includes(node.type);
    for (const [node, instances] of flat.byNode(isLoader)) {
      const files = instances.map((loader) => fileOf(flat, loader));
      const reasons = instances.map((loader) => whyNot(loader, flat, recognizer, report));
      const reason = reasons.find((each) => each && each !== DONE);
      if (reason) {
        const why = reasons.includes(undefined) ? `in one use of its subgraph, ${reason}` : reason;
        report.left(node, files, why, [OTHER_MODEL, OTHER_VAE].includes(why));
      } else if (reasons.includes(undefined)) {
        report.changed(node, files, outcome);
        edits.push(() => edit(node));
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

/** For each kind of loader: the reason to leave one, or undefined, and how to convert it. */
const CONVERSIONS = [
  { type: "MODEL", whyNot: whyNotModel, edit: convertModel, outcome: "followed by Use All GPUs" },
  { type: "VAE", whyNot: whyNotVAE, edit: convertVAE, outcome: "now the multi-GPU loader" },
];

function whyNotModel(loader, flat, recognizer) {
  const isOurs = ({ node }) => node.type === PARALLELIZE;
  const users = flat.downstream([loader], ["MODEL"], isOurs);
  const isSampler = ({ node }) => outputOf(node, "LATENT") >= 0 || outputOf(node, "GUIDER") >= 0;
  if (users.some(isOurs) && !users.some(isSampler)) {
    const isOff = ({ node }) => node.mode !== LiteGraph.ALWAYS;
    const isTurnedOff = !isOff(loader) && users.filter(isOurs).every(isOff);
    return isTurnedOff ? "its Use All GPUs node is bypassed or muted" : DONE;
  }
  if (!recognizer.model(loader)) return OTHER_MODEL;
  if (!LOADERS.has(loader.node.type))
    return "wan-sp does not know this loader; try Use All GPUs after it by hand";
  return incompatibleUser(loader, "MODEL", flat);
}

function whyNotVAE(loader, flat, recognizer, report) {
  const models = recognizer.modelsServedBy(loader);
  const maySplit = models.some((family) => WITH_SPLIT_VAE.includes(family));
  if (!maySplit && models.some(Boolean)) {
    report.note(`The VAE stays on one GPU, since only ${VAE_NAMES}'s is split.`);
    return DONE;
  }
  if (loader.node.type !== STOCK_VAE_LOADER) {
    return maySplit ? "its VAE stays on one GPU, since only Load VAE can be replaced" : DONE;
  }
  if (models.length && !maySplit) return OTHER_VAE;
  if (!recognizer.vae(loader)) return `it is not a ${VAE_NAMES} VAE that wan-sp can split`;
  return incompatibleUser(loader, "VAE", flat);
}

function incompatibleUser(loader, type, flat) {
  const user = flat.downstream([loader], [type]).find(({ node }) => INCOMPATIBLE[type].includes(node.type));
  return user && `it feeds ${describe(user.node)}, which does not work with wan-sp`;
}

function convertModel(loader) {
  const node = insertAfter(loader, outputOf(loader, "MODEL"), PARALLELIZE);
  Object.assign(node, OUR_COLORS);
  settle(node, boundsOf(loader));
}

function convertVAE(loader) {
  const bounds = boundsOf(loader);
  settle(replace(loader, VAE_LOADER), bounds);
}

/** Give a new node its loader's width, and a place of its own with room for its status. */
function settle(node, bounds) {
  const [width, height] = node.computeSize();
  node.setSize([Math.max(width, bounds.right - bounds.left), height]);
  place(node, bounds, STATUS_HEIGHT);
}
