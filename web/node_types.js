/** The node types that the commands know: ours, and other people's. */

export const PARALLELIZE = "WanSPParallelize";
export const PARALLELIZE_VAE = "WanSPParallelizeVAE";
export const MODEL_LOADER = "WanSPModelLoader";
export const VAE_LOADER = "WanSPVAELoader";
export const SETTINGS = "WanSPSettings";
export const OUR_NODES = [PARALLELIZE, PARALLELIZE_VAE, MODEL_LOADER, VAE_LOADER, SETTINGS];

/** The type of the settings node's output. */
export const SETTINGS_SLOT = "WAN_SP_SETTINGS";

export const STOCK_MODEL_LOADER = "UNETLoader";
export const STOCK_VAE_LOADER = "VAELoader";
export const GGUF_LOADER = "UnetLoaderGGUF";

/** For each loader that we serve, the input that names its file, and the folder of models that holds it. */
export const LOADERS = new Map([
  [STOCK_MODEL_LOADER, { input: "unet_name", folder: "diffusion_models" }],
  [MODEL_LOADER, { input: "unet_name", folder: "diffusion_models" }],
  [GGUF_LOADER, { input: "unet_name", folder: "diffusion_models" }],
  ["UnetLoaderGGUFAdvanced", { input: "unet_name", folder: "diffusion_models" }],
  ["DiffusionModelLoaderKJ", { input: "model_name", folder: "diffusion_models" }],
  ["GGUFLoaderKJ", { input: "model_name", folder: "diffusion_models" }],
  ["CheckpointLoaderSimple", { input: "ckpt_name", folder: "checkpoints" }],
  ["CheckpointLoaderKJ", { input: "ckpt_name", folder: "checkpoints" }],
  [STOCK_VAE_LOADER, { input: "vae_name", folder: "vae" }],
  [VAE_LOADER, { input: "vae_name", folder: "vae" }],
]);

/** The nodes that need a MODEL's layers in ComfyUI's own process, and so refuse ours. */
export const INCOMPATIBLE = ["MultiGPU_WorkUnits", "SelectModelDevice"];

/** The nodes whose work is divided whatever their VAE is. */
export const TILED_NODES = ["VAEDecodeTiled", "VAEEncodeTiled"];
