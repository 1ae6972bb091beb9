/** The command that converts the open workflow to one that opens without wan-sp. */

import { app } from "../../scripts/app.js";
import { convert } from "./conversion.js";
import { dissolve, remove, replace } from "./editing.js";
import { FlatGraph } from "./flat_graph.js";
import {
  GGUF_LOADER,
  MODEL_LOADER,
  PARALLELIZE,
  PARALLELIZE_VAE,
  SETTINGS,
  SETTINGS_SLOT,
  STOCK_MODEL_LOADER,
  STOCK_VAE_LOADER,
  VAE_LOADER,
} from "./node_types.js";
import { fileOf } from "./recognition.js";
import { Report } from "./report.js";

/** Remove our nodes, and put stock loaders in place of ours. */
export function useOneGPU() {
  return convert("Use One GPU", plan);
}

/** @returns {Plan} */
function plan() {
  const flat = new FlatGraph(app.rootGraph);
  const ofType = (...types) => flat.byNode((node) => types.includes(node.type));
  const report = new Report();
  const edits = [];

  for (const node of ofType(PARALLELIZE, PARALLELIZE_VAE).keys()) {
    report.changed(node, [], "removed");
    edits.push(() => dissolve(node));
  }

  let needsSettings = false;
  for (const [node, instances] of ofType(MODEL_LOADER, VAE_LOADER)) {
    const files = instances.map((loader) => fileOf(flat, loader));
    const { type, reason } = stockLoader(node, files);
    if (type) {
      report.changed(node, files, `now ${LiteGraph.registered_node_types[type].title}`);
      edits.push(() => replace(node, type));
    } else {
      report.left(node, files, `${reason}, so the workflow still needs wan-sp`);
      needsSettings = true;
    }
  }

  for (const node of ofType(SETTINGS).keys()) {
    if (needsSettings) {
      report.left(node, [], "it serves the loader that is left");
    } else {
      report.changed(node, [], "removed");
      edits.push(() => remove(node));
    }
  }

  if (edits.length && !needsSettings) edits.push(removeSettingsOutputs);
  report.otherwise = needsSettings ? "Nothing was converted." : "This workflow has no wan-sp nodes.";
  return { edits, report };
}

/** Return the `{type}` of the loader that reads these files without wan-sp, or the `{reason}` for none. */
function stockLoader(node, files) {
  const isGGUF = files.map((file) => /\.gguf$/i.test(file));
  if (!isGGUF.includes(true))
    return { type: node.type === VAE_LOADER ? STOCK_VAE_LOADER : STOCK_MODEL_LOADER };
  if (node.type === VAE_LOADER) return { reason: "Load VAE reads no GGUF file" };
  if (isGGUF.includes(false)) return { reason: "no other loader reads both GGUF and safetensors files" };
  if (GGUF_LOADER in LiteGraph.registered_node_types) return { type: GGUF_LOADER };
  return { reason: "a GGUF file needs the ComfyUI-GGUF pack, which is not installed" };
}

function removeSettingsOutputs() {
  for (const subgraph of app.rootGraph.subgraphs.values()) {
    for (const output of subgraph.outputs.filter(({ type }) => type === SETTINGS_SLOT)) {
      subgraph.removeOutput(output);
    }
  }
}
