/** What is particular to each family of models that wan-sp runs. */

/**
 * How to recognize a family whose files are not there to be read.
 *
 * @typedef {object} Family
 * @property {string} name As `nodes/families/` names it.
 * @property {RegExp} textEncoder Matches the `type` or the file of its text encoder's loader.
 * @property {RegExp} nodeType Matches the conditioning nodes that only it uses.
 * @property {RegExp} fileName Matches the usual names of its models and VAEs.
 * @property {RegExp} [otherVAE] Only a family whose VAE is split without a tiled node has it. Matches the
 *   VAEs that serve its models, but are of another kind.
 */

/** @type {Family[]} */
export const FAMILIES = [
  {
    name: "Wan",
    textEncoder: /^wan$|umt5/i,
    nodeType: /^Wan(?![a-z])/,
    fileName: /(?<![a-z])wan(video|move|(?![a-z]))/i,
    otherVAE: /tae|upscale/i,
  },
  {
    name: "LTX",
    textEncoder: /^ltxv$/,
    nodeType: /^LTX/,
    fileName: /(?<![a-z])ltx/i,
  },
  {
    name: "MiniMax H3",
    textEncoder: /minimax.?h3/i, // Its type is also that of MiniMax's music model.
    nodeType: /^MiniMaxH3/,
    fileName: /minimax.?h3|fasth3/i,
    otherVAE: /tae|audio/i,
  },
  {
    name: "HunyuanVideo",
    textEncoder: /^hunyuan_video/,
    nodeType: /^Hunyuan(Video|ImageToVideo)/,
    fileName: /hunyuan.?video/i,
  },
];

/** Matches the VAEs that are worth splitting though their models are not split: most of the time is theirs. */
export const SLOW_VAE = /seedvr/i;
