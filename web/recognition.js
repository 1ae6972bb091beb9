/** Tell which family a loader's model or VAE is of: by its file's header, or else by the graph and names. */

import { api } from "../../scripts/api.js";
import { FAMILIES } from "./families.js";
import { isSourceOf } from "./flat_graph.js";
import { LOADERS } from "./node_types.js";

const WEIGHT_FILE = /\.(safetensors|sft|gguf|pth?|ckpt|bin)$/i;

/** Return the name of the file that a loader would read, or undefined if only running it would tell. */
export function fileOf(flat, loader) {
  const { type, widgets, widgets_values: saved } = loader.node;
  const values = widgets?.length
    ? widgets
        .filter(({ name }) => !LOADERS.has(type) || name === LOADERS.get(type).input)
        .map(({ name }) => flat.value(loader, name))
    : Object.values(saved ?? []); // Its pack is not installed.
  return values.find((value) => typeof value === "string" && WEIGHT_FILE.test(value));
}

/**
 * Ask the server what the loaders' files hold.
 *
 * @returns {Promise<Map<string, string | null>>} For each "folder/name" that could be read, its family's
 *   name, or null if it is of none.
 */
export async function readHeaders(flat) {
  const files = flat.instances.map((instance) => pathOf(flat, instance)).filter(Boolean);
  const response = await api.fetchApi("/wan-sp/families", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify([...new Set(files)]),
  });
  return new Map(response.ok ? Object.entries(await response.json()) : []);
}

function pathOf(flat, loader) {
  const file = LOADERS.has(loader.node.type) && fileOf(flat, loader);
  return file ? `${LOADERS.get(loader.node.type).folder}/${file}` : undefined;
}

/** Recognizes the loaders of one workflow. Each method returns a `Family`, or undefined. */
export class Recognizer {
  #flat;
  #headers;

  constructor(flat, headers) {
    this.#flat = flat;
    this.#headers = headers;
  }

  /** Return the family of a loader's model. */
  model(loader) {
    const flat = this.#flat;
    if (this.#isRead(loader)) return this.#byHeader(loader);

    const users = flat.downstream([loader], ["MODEL"]);
    const feeders = [...users, ...flat.upstream(users, ["CONDITIONING", "CLIP"])];
    const encoders = feeders
      .filter((each) => isSourceOf(each.node, "CLIP") && flat.value(each, "type") !== undefined)
      .flatMap((each) => [flat.value(each, "type"), fileOf(flat, each) ?? ""]);
    if (encoders.length) return FAMILIES.find(({ textEncoder }) => encoders.some((x) => textEncoder.test(x)));

    const conditioners = feeders.filter(({ node }) =>
      node.outputs.some(({ type }) => type === "CONDITIONING"),
    );
    const byNodes = FAMILIES.find(({ nodeType }) =>
      conditioners.some(({ node }) => nodeType.test(node.type)),
    );
    return byNodes ?? this.#byName(loader);
  }

  /** Return the family of a loader's VAE, if that is split without a tiled node. */
  vae(loader) {
    if (this.#isRead(loader)) return [this.#byHeader(loader)].find((family) => family?.otherVAE);
    const family = this.modelsServedBy(loader).find(Boolean) ?? this.#byName(loader);
    const name = String(this.#flat.value(loader, "vae_name") ?? "")
      .split(/[\\/]/)
      .at(-1);
    const isBuiltIn = name !== "" && !WEIGHT_FILE.test(name); // Such as "pixel_space".
    return isBuiltIn || !family?.otherVAE || family.otherVAE.test(name) ? undefined : family;
  }

  /** Return the family of each model whose latents or conditioning pass through a loader's VAE. */
  modelsServedBy(loader) {
    const users = this.#flat.downstream([loader], ["VAE"]);
    const samplers = [...users, ...this.#flat.connected(users, ["LATENT", "CONDITIONING"])];
    const models = this.#flat.upstream(samplers, ["GUIDER", "MODEL"]);
    return models.filter(({ node }) => isSourceOf(node, "MODEL")).map((model) => this.model(model));
  }

  #isRead(loader) {
    return this.#headers.has(pathOf(this.#flat, loader));
  }

  #byHeader(loader) {
    return FAMILIES.find(({ name }) => name === this.#headers.get(pathOf(this.#flat, loader)));
  }

  #byName(loader) {
    return FAMILIES.find(({ fileName }) => fileName.test(fileOf(this.#flat, loader) ?? ""));
  }
}
