// Pictures from the visitor's files, within the server's limits.

import { RequestError } from "./server.js";

export async function readPicture(file, limits) {
  const megabytes = Math.floor(limits.body_mb * 7.5) / 10; // base64 is a third longer
  if (file.size > megabytes * 2 ** 20) throw new RequestError(`That file is too large: the limit is ${megabytes} MB.`);
  const url = await new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });
  const { naturalWidth, naturalHeight } = await load(new Image(), url);
  if (naturalWidth * naturalHeight > limits.pixels) {
    throw new RequestError(`That picture is too large: the limit is ${limits.pixels.toLocaleString("en")} pixels.`);
  }
  return url;
}

export function load(image, url) {
  return new Promise((resolve, reject) => {
    image.onload = () => resolve(image);
    image.onerror = () => reject(new RequestError("That file is not a PNG, JPEG or WebP picture."));
    image.src = url;
  });
}
