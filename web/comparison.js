/** Tell whether two states of a workflow ask for the same work, apart from our nodes. */

import { app } from "../../scripts/app.js";
import { allGraphs, FlatGraph } from "./flat_graph.js";
import { MODEL_LOADER, PARALLELIZE, PARALLELIZE_VAE, SETTINGS, VAE_LOADER } from "./node_types.js";

/**
 * Return the open workflow's prompt, and the same with its bypassed and muted nodes in it.
 *
 * Widgets give their plain values. Those that they would send may be random, or the time, or an upload.
 */
export async function readPrompts() {
  const widgets = allGraphs().flatMap(({ nodes }) => nodes.flatMap((node) => node.widgets ?? []));
  const serializers = new Map(widgets.filter((x) => x.serializeValue).map((x) => [x, x.serializeValue]));
  try {
    for (const widget of serializers.keys()) widget.serializeValue = undefined;
    const { output } = await app.graphToPrompt();
    return JSON.parse(JSON.stringify([output, new FlatGraph(app.rootGraph).toPrompt()]));
  } finally {
    for (const [widget, serializeValue] of serializers) widget.serializeValue = serializeValue;
  }
}

/** Name each node and input in which two results of `readPrompts` differ. */
export function differences(before, after) {
  return [...new Set(before.flatMap((prompt, index) => [...compare(prompt, after[index])]))];
}

function* compare(...prompts) {
  const [before, after] = prompts.map(withoutOurNodes);
  for (const id of new Set([...before.keys(), ...after.keys()])) {
    const pair = [before.get(id), after.get(id)];
    const name = `${pair.find(Boolean).type} #${id}`;
    const isSwapped = pair.some((node) => [MODEL_LOADER, VAE_LOADER].includes(node?.type));
    if (pair.includes(undefined) || (pair[0].type !== pair[1].type && !isSwapped)) {
      yield name;
      continue;
    }
    for (const input of Object.keys({ ...pair[0].inputs, ...pair[1].inputs })) {
      const [old, now] = pair.map(({ inputs }) => JSON.stringify(inputs[input]));
      const isOfOneLoader = isSwapped && (old === undefined || now === undefined);
      if (old !== now && !isOfOneLoader) yield `the input ${input} of ${name}`;
    }
  }
}

/** Return a prompt's nodes by their ids, with Use All GPUs skipped and the settings left out. */
function withoutOurNodes(prompt) {
  const skipped = (value) => {
    const source = Array.isArray(value) ? prompt[value[0]] : undefined;
    if (source?.class_type === PARALLELIZE) return skipped(source.inputs.model);
    if (source?.class_type === PARALLELIZE_VAE) return skipped(source.inputs.vae);
    // A video's preview is an input with an empty text, from whenever it has loaded.
    return source?.class_type === SETTINGS || value === "" ? undefined : value;
  };
  const nodes = new Map();
  for (const [id, { class_type: type, inputs }] of Object.entries(prompt)) {
    const values = Object.entries(inputs).map(([name, value]) => [name, skipped(value)]);
    const isOurs = [PARALLELIZE, PARALLELIZE_VAE, SETTINGS].includes(type);
    if (!isOurs) nodes.set(id, { type, inputs: Object.fromEntries(values) });
  }
  return nodes;
}
